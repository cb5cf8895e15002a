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
