"""The choice of a removal, with scripted runs of the gold patch in the place of containers."""

from types import SimpleNamespace

import pytest

from checkers.featurebench.junit import Case
from checkers.featurebench.original import Originals
from checkers.featurebench.testbed import FileRun, Removal, Survey
from checkers.featurebench.trials import Trial

THOROUGH, WEAKER = Removal(["copy.py", "x.pyc"]), Removal(["x.pyc"], leaves_copies=True)


def runs(failing=None):
    cases = {name: Case("failed" if name == failing else "passed") for name in "ab"}
    return [FileRun("test_x.py", int(bool(failing)), "", cases)]


class Scripted:
    """After the thorough removal, the gold patch fails each of these tests in turn."""

    may_choose_network = False

    def use_network(self, is_needed):
        self.network = is_needed

    def __init__(self, level, failing):
        self.task, self.failing = SimpleNamespace(level=level), iter(failing)

    async def survey(self):
        return Survey([THOROUGH, WEAKER])

    async def original_code(self, survey):
        return runs()

    async def for_score(self, patch, survey, removal):
        return Trial(runs=runs(next(self.failing) if removal == THOROUGH else None))


@pytest.mark.parametrize("level", [1, 2])
@pytest.mark.parametrize(
    ("failing", "removal", "is_cached"),
    [(["a", None], THOROUGH, True), (["a", "b"], THOROUGH, False), (["a", "a"], WEAKER, True)],
)
async def test_only_a_failure_that_repeats_weakens_the_removal(
    level, failing, removal, is_cached, monkeypatch
):
    monkeypatch.setenv("ENGINE_CACHE", "cache")
    found = await Originals().get("task", Scripted(level, failing), afresh=False)
    assert found.removal == removal
    later = await Originals().get("task", Scripted(level, [None]), afresh=False)
    assert (later == found) == is_cached


@pytest.mark.parametrize(("offline", "is_needed"), [("aaa", True), (["a", "a", None], False)])
async def test_only_a_failure_that_repeats_earns_a_network(offline, is_needed):
    class Offline(Scripted):
        may_choose_network, network = True, False

        async def original_code(self, survey):
            return runs(None if self.network else next(self.failing))

        async def for_score(self, patch, survey, removal):
            return Trial(runs=await self.original_code(survey))

    trials = Offline(1, offline)
    found = await Originals().get("another task", trials, afresh=True)
    assert found.needs_network == trials.network == is_needed
