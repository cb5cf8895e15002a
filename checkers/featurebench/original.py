"""What a task's tests do on the original code, worked out once for each task and image."""

from collections.abc import Iterator, Sequence
from functools import cache as memoize
from weakref import WeakValueDictionary

import anyio
from msgspec import Struct
from msgspec.structs import replace

from checkers.featurebench import scripts
from checkers.featurebench.junit import having
from checkers.featurebench.testbed import FileRun, Removal, Survey, program
from checkers.featurebench.trials import Trials
from checkers.featurebench.verdicts import lost_passes
from engine.digests import digest
from engine.errors import ItemError
from engine.storage.cache import Cache
from engine.threads import in_thread

_OUTPUT_KEPT = 20_000

cache = Cache("featurebench")


class Original(Struct, frozen=True):
    survey: Survey
    removal: Removal | None = None
    """The most thorough that the gold patch passes with, or else the one that costs it least."""
    runs: list[FileRun] = []
    """The gold patch's, after that removal."""
    with_solution: list[FileRun] = []
    """Only if some tests pass with the solution in place, and not without it."""
    needs_network: bool = False

    @property
    def expected(self) -> list[FileRun]:
        return self.with_solution or self.runs

    @property
    def keeps_solution(self) -> bool:
        return bool(self.with_solution or (self.removal and self.removal.leaves_copies))


class Originals:
    """Attempts at one task share one `Original`, and later runs find it in the cache."""

    def __init__(self) -> None:
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._unsaved: dict[str, Original] = {}
        self._fresh: set[str] = set()

    async def get(self, conditions: object, trials: Trials, *, afresh: bool) -> Original:
        """The task's `Original`, from the cache or else by running the gold patch.

        `conditions` is all that the outcomes depend on. `afresh` ignores what earlier runs cached.
        """
        key = await in_thread(_key, conditions)
        async with self._turns.setdefault(key, anyio.Lock()):
            original = self._unsaved.get(key)
            if original is None and (key in self._fresh or not afresh):
                original = await in_thread(cache.load, key, Original)
            original = original or await self._work_out(key, trials)
        trials.use_network(original.needs_network)
        return original

    async def renew(self, conditions: object, trials: Trials) -> Original:
        return await self._work_out(await in_thread(_key, conditions), trials)

    async def _work_out(self, key: str, trials: Trials) -> Original:
        original = await _with_least_network(trials)
        self._fresh.add(key)
        # A failure may have been chance, so the next run tries again.
        is_doubtful = not _all_pass(original.runs if trials.task.level == 1 else original.expected)
        if is_doubtful or not await in_thread(cache.save, key, original):
            self._unsaved[key] = original
            await in_thread(cache.forget, key)
        return original


async def _with_least_network(trials: Trials) -> Original:
    """Without a network, unless some test passes with one and twice fails to without."""
    offline = await _work_out(trials)
    if not trials.may_choose_network or _none_left_to_pass(offline.expected):
        return offline
    trials.use_network(True)
    online = await trials.original_code(offline.survey)
    trials.use_network(False)
    if not (lost := _lost(offline.expected, online)):
        return offline
    lost_again = _lost(await trials.original_code(offline.survey), online)
    if _tests_among(lost).isdisjoint(_tests_among(lost_again)):
        return offline
    trials.use_network(True)
    return replace(await _work_out(trials), needs_network=True)


def _none_left_to_pass(runs: Sequence[FileRun]) -> bool:
    """A test may also skip itself for want of a network."""
    return _all_pass(runs) and not any(having(run.cases, ["skipped"]) for run in runs)


async def _work_out(trials: Trials) -> Original:
    survey = await trials.survey()
    kept = replace(survey, removals=[])
    whole = _trimmed(await trials.original_code(survey)) if trials.task.level == 2 else []
    tried: list[Original] = []
    for removal in _removals(survey, tried, trials.task.level):
        if any(removal == each.removal for each in tried):
            continue
        trial = await trials.for_score("gold", survey, removal)
        if trial.rejection:
            raise ItemError(f"the task's gold patch does not apply: {trial.rejection}")
        tried.append(Original(kept, removal, _trimmed(trial.runs)))
        if not whole and trial.all_exited_0:
            return tried[-1]
        whole = whole or _trimmed(await trials.original_code(survey))
        if not (lost := _lost(trial.runs, whole)):
            return tried[-1]
        # A flaky test must not pass for one that needs the solution, and so weaken the removal.
        again = (await trials.for_score("gold", survey, removal)).runs
        if len(lost_again := _lost(again, whole)) < len(lost):
            tried[-1] = Original(kept, removal, _trimmed(again))
        if _tests_among(lost).isdisjoint(_tests_among(lost_again)):
            return tried[-1]
    best = min(tried, key=lambda each: len(_lost(each.runs, whole)), default=Original(kept))
    return replace(best, with_solution=whole)


def _removals(survey: Survey, tried: Sequence[Original], level: int) -> Iterator[Removal]:
    """The removals to try, the most thorough first. More follow if no test has passed yet.

    What breaks the tests may be our plug-in, or the loss of a file that was taken for a copy.
    Neither is a reason to leave the original project in place.
    """
    yield from survey.removals
    if not any(having(each.runs[0].cases, ["passed"]) for each in tried):
        yield from (replace(removal, is_watched=False) for removal in survey.removals)
        if level == 1:
            bytecode = [path for path in survey.removals[0].paths if path.endswith(".pyc")]
            if bytecode != survey.removals[0].paths:
                yield Removal(bytecode, leaves_copies=True)


def _lost(runs: Sequence[FileRun], whole: Sequence[FileRun]) -> set[tuple[str, str]]:
    """The file and name of each test that passes only in `whole`. No name means the file's run."""
    lost = set()
    for run, before in zip(runs, whole, strict=True):
        lost |= {(run.file, test) for test in lost_passes(run, before)}
        if before.exit_code == 0 and run.exit_code != 0:
            lost.add((run.file, ""))
    return lost


def _tests_among(lost: set[tuple[str, str]]) -> set[tuple[str, str]]:
    """Leaves out the failure of a file that the failure of a named test explains."""
    explained = {(file, "") for file, test in lost if test}
    return lost - explained


def _all_pass(runs: Sequence[FileRun]) -> bool:
    return all(run.exit_code == 0 for run in runs)


def _trimmed(runs: Sequence[FileRun]) -> list[FileRun]:
    return [replace(r, output="" if r.exit_code == 0 else r.output[-_OUTPUT_KEPT:]) for r in runs]


def _key(conditions: object) -> str:
    return f"originals/{digest((conditions, _programs()))}"


@memoize
def _programs() -> str:
    """A digest of the code that runs in containers, so that a change to it empties the cache."""
    shell = [text for name, text in vars(scripts).items() if name.isupper()]
    return digest((shell, [program(name) for name in ("survey", "stand_in", "witness")]))
