from typing import get_args

from engine.calls.policy import POLICIES, FaultKind


def test_every_kind_of_fault_has_a_policy():
    assert POLICIES.keys() == set(get_args(FaultKind))
