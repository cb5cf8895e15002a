"""A task's steps, carried out in its container."""

import glob
import re
import shlex
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import Literal, cast

import msgspec
from msgspec import Struct

from checkers.featurebench import scripts
from checkers.featurebench.junit import Cases, last_error, read_junit
from checkers.featurebench.machinery import State
from checkers.featurebench.scripts import MASK_FILE, PATCH_FILE, PLUGINS, TESTS_FILE, WORK
from checkers.featurebench.tasks import TESTBED, Task
from engine.api.sandbox import Container, Ran
from engine.errors import ItemError
from engine.threads import in_thread

Record = Literal["nothing", "report", "report and witness"]

LACKS_A_PACKAGE = "it needs a package that the image lacks; --network true lets it fetch that"

_LONG_STEP = 600.0
_SHORT_STEP = 120.0
_MAX_LOGGED = 2**20
_MAX_REPORT = 128 * 2**20
_MAX_TREE = 2 * 2**30
_USES_PYTEST = re.compile(r"py\.?test")
_OUR_OWN_LINE = re.compile(rf"-+ generated xml file: {WORK}/junit-\d+\.xml -+\n")
_NOT_FETCHED = re.compile(rb"after connection broken by|BackendUnavailable|command 'bdist_wheel'")
_IN_THE_WAY = {"mlflow/mlflow": ["libs/skinny/mlflow", "libs/tracing/mlflow"]}
_ALWAYS_REMOVED = (scripts.ORIGINAL, MASK_FILE, TESTS_FILE)


class FileRun(Struct, frozen=True):
    """One test file's run."""

    file: str
    exit_code: int | None
    output: str
    cases: Cases | None


class Removal(Struct, frozen=True):
    """What must go for the solution to be gone, besides the original project and the diffs."""

    paths: list[str] = []
    files: dict[str, str] = {}
    """At level 2, the new text of those of the project's modules that the tests still import."""
    is_watched: bool = True
    """False if the tests then run without our plug-in."""
    leaves_copies: bool = False

    @property
    def in_tree(self) -> list[str]:
        return [path.removeprefix(TESTBED) for path in self.paths if path.startswith(TESTBED)]


class Survey(Struct, frozen=True):
    """Where a task's solution is in its image."""

    removals: list[Removal] = []
    """The most thorough first."""
    masked: list[str] = []
    """At level 1, the files that the mask changes."""
    stand_in: str = ""
    """At level 2, which of the original's names `agent_code` must have, if that could be told."""


def lifetime(task: Task) -> float:
    """Seconds that are more than all the steps in one container can take."""
    return 10 * _LONG_STEP + len(task.test_files) * (task.timeout + _SHORT_STEP)


@cache
def program(name: str) -> bytes:
    return (files("checkers.featurebench.inside") / f"{name}.py").read_bytes()


class Testbed:
    """Runs a task's steps. One that fails through no fault of the patch raises `ItemError`."""

    def __init__(
        self, replace_container: Callable[[bool], Awaitable[Container]], task: Task, log: list[str]
    ) -> None:
        self.network = False
        """Whether the next container has one."""
        self._replace_container = replace_container
        self._task = task
        self._log = log
        self._has_network: bool | None = None
        self._reports = 0

    async def start(self, purpose: str) -> None:
        """Start a new container, in the place of any earlier one."""
        self._log.append(f"==== {purpose}{', with a network' * self.network}")
        if self._has_network == self.network:
            await self._container.renew()
        else:
            self._container: Container = await self._replace_container(self.network)
            self._has_network = self.network
        if self._task.exports:
            await self._require("setting variables", scripts.EXPORT, *self._task.exports)
        await self._write_diff(TESTS_FILE, self._task.test_patch.encode())

    async def prepare(self, *, keep_targets: bool, without: Sequence[str] = ()) -> None:
        """Make the tree that the agent was given."""
        task = self._task
        if task.level == 2:
            await self._require("emptying the testbed", scripts.EMPTY)
            return
        await self._write_diff(MASK_FILE, task.mask.encode())
        unwanted = [*(() if keep_targets else task.targets), *_IN_THE_WAY.get(task.repo, ())]
        await self._require("masking the feature", scripts.MASK, *unwanted, *without)

    async def survey(self) -> Survey:
        """Find the solution in the image. The tree must be masked or, at level 2, restored."""
        task, phase = self._task, "looking for copies of the solution"
        await self._container.write(f"{WORK}/survey.py", program("survey"))
        if task.level == 1:
            await self._require(phase, scripts.SURVEY_MASKED, task.repo)
        else:
            await self._require(phase, scripts.SURVEY_POINTED, task.repo, task.targets[0])
        try:
            return msgspec.json.decode(await self._read(f"{WORK}/survey.json"), type=Survey)
        except msgspec.DecodeError as error:
            raise ItemError(f"{phase} failed: {error}") from None

    async def gold_patch(self) -> bytes:
        excluded = _excluding(self._task.targets)
        await self._require("reversing the mask", scripts.REVERSE_MASK, *excluded)
        return await self._read(PATCH_FILE)

    async def apply(self, patch: bytes, ignoring: Sequence[str] = ()) -> str | None:
        """Apply all of a prediction or none. Return git's message, if it refuses."""
        await self._write_diff(PATCH_FILE, patch)
        phase, options = "applying the patch", _excluding(ignoring)
        ran = await self._step(phase, scripts.APPLY, *options, timeout=_SHORT_STEP)
        return None if ran.exit_code == 0 else _last_lines(ran)

    async def changes(self) -> dict[str, State]:
        """The files that the patch just applied names."""
        entries = (entry.partition("\t") for entry in await self._listed())
        return {path: cast("State", state) for state, _, path in entries}

    async def put_back(self, paths: Iterable[str]) -> None:
        await self._write_list("machinery", sorted(paths))
        await self._require("putting the test machinery back", scripts.PUT_BACK)

    async def bring_back_target(self) -> bool:
        """Restore the official test file. Return False if the patch has obstructed that."""
        phase, target = "restoring the target tests", self._task.targets[0]
        ran = await self._step(phase, scripts.BRING_BACK_TARGET, target, timeout=_SHORT_STEP)
        if ran.exit_code not in (0, scripts.BLOCKED):
            raise ItemError(f"{phase} failed: {_last_lines(ran)}")
        return ran.exit_code == 0

    async def remove_solution(self, removal: Removal) -> None:
        # Every import looks for the project's bytecode, so that would tell nothing.
        bytecode = [TESTBED + path for path in removal.in_tree if path.endswith(".pyc")]
        await self._write_list("removed", sorted({*_ALWAYS_REMOVED, *removal.paths} - {*bytecode}))
        await self._require("removing the solution", scripts.REMOVE, *bytecode)

    async def was_solution_sought(self) -> bool:
        """Whether anything may have looked where `remove_solution` removed a file."""
        script = f"work={WORK}\n{scripts.WAS_LEFT_ALONE}"
        phase = "checking what was looked for"
        ran = await self._container.run(["bash", "-c", script], phase=phase, timeout=_SHORT_STEP)
        return ran.exit_code != 0

    async def restore_project(self, *, pointed_at_agent: bool, is_sure: bool = True) -> None:
        """Copy the project back. Once the patch's code has run, pass `is_sure=False`."""
        step = self._require if is_sure else self._step
        await step("restoring the project", scripts.RESTORE)
        if pointed_at_agent and self._task.test_patch.strip():
            await step("pointing the tests at the patch", scripts.POINT_TESTS_AT_AGENT)

    async def install_stand_in(self, plan: str) -> None:
        await self._require("copying the original project", scripts.KEEP_FOR_STAND_IN)
        await self._container.write(f"{WORK}/stand_in.json", plan.encode())
        await self._container.write(f"{PLUGINS}/agent_code.py", program("stand_in"))

    async def set_project_aside(self, removal: Removal) -> None:
        """Keep the project for a level 2 task's tests, less the solution."""
        for path, text in removal.files.items():
            await self._container.write(TESTBED + path, text.encode())
        await self._write_list("removed", [*_ALWAYS_REMOVED, *removal.paths])
        await self._require("removing the solution", scripts.SET_PROJECT_ASIDE)

    async def bring_project_back(self) -> None:
        await self._step("bringing the project back", scripts.BRING_PROJECT_BACK)

    async def note_machinery(self) -> str:
        """Return the container's time, for `undo_machinery`."""
        ran = await self._require("noting the test machinery", scripts.BEFORE_INSTALL)
        return ran.output.decode(errors="replace").strip().rpartition("\n")[2]

    async def install(self) -> str | None:
        """Install the patched project. Return the cause, if that fails."""
        script = scripts.INSTALL if self.network else scripts.INSTALL_OFFLINE
        ran = await self._step("installing the patch", script)
        if not self.network and _lacks_a_package(ran):
            # pip fetches the tools for a build anew, even where the image has them.
            ran = await self._step(
                "using the image's build tools", f"{script} --no-build-isolation"
            )
            if _lacks_a_package(ran):
                return LACKS_A_PACKAGE
        if not ran.exit_code:
            return None if ran.exit_code == 0 else "it timed out"
        lines = map(str.strip, ran.output.decode(errors="replace").splitlines())
        return last_error("\n".join(lines)).rstrip(".") or _last_lines(ran)

    async def undo_machinery(self, since: str) -> list[str] | None:
        """Put back the test machinery that the installation changed, and return its paths.

        Return `None` if the installation also changed the copies that it is put back from.
        """
        ran = await self._step("checking the test machinery", scripts.AFTER_INSTALL, since)
        return None if ran.exit_code == scripts.BLOCKED else await self._listed()

    async def test_all(self, record: Record) -> list[FileRun]:
        """Run each of the task's test files. Only pytest can record more than its output."""
        if not _USES_PYTEST.search(self._task.command):
            record = "nothing"
        if record == "report and witness":
            await self._container.write(f"{PLUGINS}/engine_witness.py", program("witness"))
        return [await self._test(file, record) for file in self._task.test_files]

    async def archive(self) -> bytes:
        await self._require("packing the tree", scripts.ARCHIVE)
        return await self._read(f"{WORK}/tree.tar", _MAX_TREE)

    async def _test(self, file: str, record: Record) -> FileRun:
        self._reports += 1
        report = f"{WORK}/junit-{self._reports}.xml"
        script = _test_script(self._task.command, file, record, report)
        ran = await self._container.run(
            _in_login_shell(script), phase=f"running {file}", timeout=self._task.timeout
        )
        self._log.append(f"== running {file}: {_ending(ran)}")
        content = None if record == "nothing" else await self._container.read(report, _MAX_REPORT)
        return await in_thread(_file_run, file, ran, content)

    async def _step(
        self, phase: str, script: str, *arguments: str, timeout: float = _LONG_STEP
    ) -> Ran:
        ran = await self._container.run(
            _in_login_shell(script, *arguments),
            phase=phase,
            timeout=timeout,
            max_output=_MAX_LOGGED,
        )
        output = ran.output.decode(errors="replace")
        self._log.append(f"== {phase}: {_ending(ran)}\n{output}".rstrip())
        return ran

    async def _require(self, phase: str, script: str, *arguments: str) -> Ran:
        if (ran := await self._step(phase, script, *arguments)).exit_code != 0:
            advice = "check that the image and the data set's version belong together"
            raise ItemError(f"{phase} failed in {self._task.image}: {_last_lines(ran)}; {advice}")
        return ran

    async def _write_diff(self, path: str, diff: bytes) -> None:
        await self._container.write(path, diff if diff.endswith(b"\n") else diff + b"\n")

    async def _write_list(self, name: str, paths: Iterable[str]) -> None:
        listed = "".join(f"{path}\0" for path in paths)
        await self._container.write(f"{WORK}/{name}", listed.encode(errors="surrogateescape"))

    async def _read(self, path: str, max_size: int = _MAX_REPORT) -> bytes:
        if (content := await self._container.read(path, max_size)) is None:
            raise ItemError(f"{path} is missing from the container, or over {max_size:,} bytes")
        return content

    async def _listed(self) -> list[str]:
        content = await self._container.read(f"{WORK}/changes") or b""
        return content.decode(errors="surrogateescape").split("\0")[:-1]


def _lacks_a_package(ran: Ran) -> bool:
    return bool(ran.exit_code and _NOT_FETCHED.search(ran.output))


def _excluding(paths: Iterable[str]) -> list[str]:
    return [f"--exclude={glob.escape(path)}" for path in paths]


def _in_login_shell(script: str, *arguments: str) -> list[str]:
    # The arguments are set late, as a start-up file that sources conda's `activate` would use them.
    return ["bash", "-lc", f"{scripts.PRELUDE}set -- {shlex.join(arguments)}\n{script}"]


def _test_script(command: str, file: str, record: Record, report: str) -> str:
    # In the newer dialect, tests that record properties would get a warning they do not expect.
    options = [] if record == "nothing" else [f"--junitxml={report}", "-o", "junit_family=xunit1"]
    if record == "report and witness":
        options += ["-p", "engine_witness"]
        command = command.replace("PYTHONPATH=", f"PYTHONPATH={PLUGINS}:")
    find_plugins = f"[ ! -d {PLUGINS} ] || export PYTHONPATH=${{PYTHONPATH:+$PYTHONPATH:}}{PLUGINS}"
    words = shlex.join([*options, TESTBED + file])
    return f"activate && cd /testbed && {{ {find_plugins}; }} && {command} {words}"


def _file_run(file: str, ran: Ran, report: bytes | None) -> FileRun:
    output = ran.output.decode(errors="replace")
    if (at := output.rfind(" generated xml file: ")) >= 0:
        start = output.rfind("\n", 0, at) + 1
        if line := _OUR_OWN_LINE.match(output, start):
            output = output[:start] + output[line.end() :]
    return FileRun(file, ran.exit_code, output, read_junit(report))


def _ending(ran: Ran) -> str:
    return "timed out" if ran.exit_code is None else f"exit status {ran.exit_code}"


def _last_lines(ran: Ran) -> str:
    lines = ran.output.decode(errors="replace").strip().splitlines()
    last = " ".join(lines[-2:])[:400].rstrip(".")
    return last if last and ran.exit_code is not None else _ending(ran)
