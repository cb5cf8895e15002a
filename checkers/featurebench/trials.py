"""Running a task's tests once, in a new container: for our score, or as `fb eval` does."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from checkers.featurebench.machinery import machinery_among
from checkers.featurebench.tasks import Task
from checkers.featurebench.testbed import FileRun, Removal, Survey, Testbed

Patch = bytes | Literal["gold", "no change"]


class Trial(Struct, frozen=True, kw_only=True):
    runs: Sequence[FileRun] = ()
    """Empty if the patch was rejected."""
    patch: bytes = b""
    rejection: str | None = None
    failed_installation: str | None = None
    obstruction: str | None = None
    """How the patch kept the official tests from being restored."""
    machinery: Sequence[str] = ()
    """What the patch changed of the test machinery, which was put back."""

    @property
    def all_exited_0(self) -> bool:
        return bool(self.runs) and all(run.exit_code == 0 for run in self.runs)


class Trials:
    def __init__(
        self, testbed: Testbed, task: Task, *, white_box: bool, network: bool | None
    ) -> None:
        self.task = task
        self.testbed = testbed
        self.may_choose_network = network is None
        testbed.network = bool(network)
        self._white_box = white_box
        self._is_surveyed = False
        """The container is masked and has run nothing else, so one trial of gold can use it."""

    def use_network(self, is_needed: bool) -> None:
        """For the trials from now on, unless the user has decided."""
        if self.may_choose_network:
            self.testbed.network = is_needed

    async def survey(self) -> Survey:
        await self.testbed.start("surveying the image")
        if self.task.level == 1:
            await self.testbed.prepare(keep_targets=self._white_box)
            self._is_surveyed = True
        else:
            await self.testbed.restore_project(pointed_at_agent=True)
        return await self.testbed.survey()

    async def as_fb_eval(self, patch: bytes) -> Sequence[FileRun]:
        testbed = self.testbed
        await testbed.start("running the patch as fb eval does")
        await testbed.prepare(keep_targets=self._white_box)
        if await testbed.apply(patch):
            return ()
        if self.task.level == 1:
            await testbed.bring_back_target()
        else:
            await testbed.install()
            await testbed.restore_project(pointed_at_agent=True, is_sure=False)
        return await testbed.test_all("nothing")

    async def for_score(self, patch: Patch, survey: Survey, removal: Removal | None) -> Trial:
        """Run the patch with the test machinery put back, and after the `removal` if any."""
        if self.task.level == 1:
            return await self._level_1(patch, survey, removal)
        return await self._level_2(patch, survey, removal)

    async def original_code(self, survey: Survey) -> Sequence[FileRun]:
        """The original's own results, with nothing removed or watched."""
        if self.task.level == 1:
            return (await self.for_score("gold", survey, None)).runs
        await self.testbed.start("running the original code")
        await self.testbed.restore_project(pointed_at_agent=False)
        return await self.testbed.test_all("report")

    async def _level_1(self, patch: Patch, survey: Survey, removal: Removal | None) -> Trial:
        testbed, copies = self.testbed, removal.in_tree if removal else []
        is_ready, self._is_surveyed = self._is_surveyed and patch == "gold", False
        if not is_ready:
            await testbed.start(_purpose(patch, removal))
            await testbed.prepare(keep_targets=self._white_box, without=copies)
        diff = await testbed.gold_patch() if patch == "gold" else _given(patch)
        if diff and (rejection := await testbed.apply(diff, ignoring=copies)):
            return Trial(patch=diff, rejection=rejection)
        changes = await testbed.changes() if diff else {}
        if machinery := machinery_among(changes, self.task.test_files, survey.masked):
            await testbed.put_back(machinery)
        is_official = await testbed.bring_back_target()
        if removal:
            await testbed.remove_solution(removal)
        obstruction = f"the patch keeps {self.task.targets[0]} from being restored"
        return Trial(
            runs=await self._test(removal),
            patch=diff,
            obstruction=None if is_official else obstruction,
            machinery=machinery,
        )

    async def _level_2(self, patch: Patch, survey: Survey, removal: Removal | None) -> Trial:
        testbed, diff = self.testbed, _given(patch)
        await testbed.start(_purpose(patch, removal))
        await testbed.restore_project(pointed_at_agent=True)
        if patch == "gold":
            await testbed.install_stand_in(survey.stand_in)
        await testbed.set_project_aside(removal or Removal())
        await testbed.prepare(keep_targets=False)
        if diff and (rejection := await testbed.apply(diff)):
            return Trial(patch=diff, rejection=rejection)
        failure, machinery = await self._install() if diff else (None, [])
        await testbed.bring_project_back()
        obstruction = "the installation changed the files that the tests are restored from"
        return Trial(
            runs=await self._test(removal),
            patch=diff,
            failed_installation=failure,
            obstruction=obstruction if machinery is None else None,
            machinery=machinery or (),
        )

    async def _install(self) -> tuple[str | None, list[str] | None]:
        since = await self.testbed.note_machinery()
        return await self.testbed.install(), await self.testbed.undo_machinery(since)

    async def _test(self, removal: Removal | None) -> list[FileRun]:
        is_watched = removal and removal.is_watched
        return await self.testbed.test_all("report and witness" if is_watched else "report")


def _given(patch: Patch) -> bytes:
    return patch if isinstance(patch, bytes) else b""


def _purpose(patch: Patch, removal: Removal | None) -> str:
    what = {"gold": "the gold patch", "no change": "the tests with no change"}
    subject = "the patch" if isinstance(patch, bytes) else what[patch]
    return f"running {subject}, {'without' if removal else 'with'} the original solution"
