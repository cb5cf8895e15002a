"""One prediction, from an item to its outcome and files."""

import traceback
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec import Struct
from msgspec.structs import asdict, replace

from checkers.featurebench import reports, validation
from checkers.featurebench.grading import EMPTY, Graded, Grader
from checkers.featurebench.original import Originals
from checkers.featurebench.review import review_files
from checkers.featurebench.tasks import TESTBED, Task
from checkers.featurebench.testbed import Testbed, lifetime
from checkers.featurebench.trials import Trials
from checkers.featurebench.verdicts import failures_in
from engine.api.records import Artefacts, Item, Outcome
from engine.api.sandbox import Container, ContainerSpec, ImageSandbox
from engine.errors import ItemError
from engine.text import encodable
from engine.threads import in_thread

_LOG = "run_instance.log"
_MOST_MACHINERY_LISTED = 50


class Caps(Struct, frozen=True, kw_only=True, omit_defaults=True):
    memory: int | None
    cpus: float | None
    processes: int
    network: bool | None
    """`None` leaves it to the gold patch."""
    disk: int | None = None


class Submission(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that a verdict depends on, so that it is reached again when any of it changes."""

    task: Task
    patch: str | None
    gold: bool
    white_box: bool
    caps: Caps
    validation_runs: int = 0
    """If it is the task that is checked, how often its gold patch runs."""
    statement: str = ""
    """What the agent was asked to do. It is only shown."""

    @property
    def image(self) -> str:
        return self.task.image

    @property
    def gpus(self) -> int:
        return self.task.gpus


class Attempt:
    def __init__(
        self, item: Item[Submission], originals: Originals, *, review: bool, proxy_port: int | None
    ) -> None:
        self._item = item
        self._task = item.data.task
        self._originals = originals
        self._review = review
        self._proxy_port = proxy_port
        self._patch = None if item.data.patch is None else item.data.patch.encode()
        self._log: list[str] = []
        self._files: dict[str, bytes] = {}

    async def evaluate(self, sandbox: ImageSandbox) -> Outcome:
        try:
            graded = await self._grade(sandbox)
        except ItemError as error:
            return self._fault(str(error), traceback.format_exc())
        return await in_thread(self._outcome, graded)

    async def validate(self, sandbox: ImageSandbox) -> Outcome:
        runs, folder = self._item.data.validation_runs, f"validation/{self._item.id}"
        async with self._trials(sandbox) as (trials, conditions):
            original = await self._originals.renew(conditions, trials)
            finding = await validation.validate(trials, original, runs, self._log)
        self._log.append(f"== {finding.outcome}: {finding.reason}")
        is_valid, log = finding.outcome == "valid", f"{folder}/{_LOG}"
        reason = finding.reason if is_valid else f"{finding.reason}; see {log}"
        return Outcome(
            score=float(is_valid),
            detail={"outcome": finding.outcome, "reason": reason, "log": log},
            artefacts=Artefacts(folder, {_LOG: self._encoded_log()}),
        )

    async def _grade(self, sandbox: ImageSandbox) -> Graded:
        is_gold, graded = self._item.data.gold, Graded(EMPTY)
        has_patch = is_gold or bool((self._patch or b"").strip())
        if not (has_patch or self._review):
            return graded
        async with self._trials(sandbox) as (trials, conditions):
            if has_patch:
                original = await self._originals.get(conditions, trials, afresh=self._item.redo)
                grader = Grader(trials, original, self._log)
                graded = await grader.grade("gold" if is_gold else self._patch or b"")
                self._patch = graded.patch
            if self._review:
                await self._add_review(trials.testbed)
        return graded

    @asynccontextmanager
    async def _trials(self, sandbox: ImageSandbox) -> AsyncIterator[tuple[Trials, object]]:
        """Yield the item's `Trials`, and the conditions that the original's outcomes depend on.

        No container is asked for until one is needed, so waiting for those outcomes takes no slot.
        """
        spec, submission = self._container_spec(), self._item.data
        async with sandbox.image(spec) as image, AsyncExitStack() as stack:

            async def replace_container(network: bool) -> Container:
                await stack.aclose()
                port = self._proxy_port if network else None
                wanted = replace(spec, network=network, proxy_port=port)
                return await stack.enter_async_context(sandbox.container(wanted))

            testbed = Testbed(replace_container, self._task, self._log)
            trials = Trials(
                testbed, self._task, white_box=submission.white_box, network=submission.caps.network
            )
            has_proxy = self._proxy_port is not None
            yield trials, (self._task, image, submission.caps, submission.white_box, has_proxy)

    async def _add_review(self, testbed: Testbed) -> None:
        try:
            self._files |= await review_files(testbed, self._task, self._patch or b"")
        except ItemError as error:  # the verdict stands without it
            self._log.append(f"== no review: {error}")

    def _container_spec(self) -> ContainerSpec:
        task = self._task
        return ContainerSpec(
            image=task.image,
            title=f"{self._item.id} (attempt {self._item.attempt})",
            workdir=TESTBED,
            environment=task.environment,
            gpus=task.gpus,
            shared_memory=task.shared_memory,
            lifetime=lifetime(task),
            **asdict(replace(self._item.data.caps, network=False)),
        )

    def _outcome(self, graded: Graded) -> Outcome:
        verdict = graded.verdict
        report = self._report(graded)
        self._log.append(f"== {verdict.outcome}: {verdict.reason}")
        outputs = reports.output_files(graded.runs)
        self._files |= {"patch.diff": self._patch or b"", **outputs}
        names = dict(zip((run.file for run in graded.runs), outputs, strict=True))
        log = f"{self._folder}/{names.get(verdict.file or '', _LOG)}"
        needs_no_log = verdict.outcome in ("resolved", "empty patch")
        machinery = graded.machinery[:_MOST_MACHINERY_LISTED]
        return Outcome(
            score=None if verdict.outcome == "untested" else float(verdict.outcome == "resolved"),
            status="unreadable" if verdict.outcome == "untested" else "scored",
            reference_score=float(report.resolved),
            detail={
                "outcome": verdict.outcome,
                "reason": verdict.reason if needs_no_log else f"{verdict.reason}; see {log}",
                "log": log,
                "pass_rate": verdict.pass_rate,
                "failed_tests": failures_in(graded.runs),
                "solution_kept": graded.solution_kept,
                "needs_network": graded.needs_network,
                "machinery": list(map(encodable, machinery)),
                **_for_top_report(report),
            },
            artefacts=self._artefacts(report),
        )

    def _fault(self, message: str, trace: str) -> Outcome:
        report = replace(self._report(Graded(EMPTY)), error=message, traceback=trace)
        self._log.append(f"== error: {message}")
        return Outcome(
            status="error",
            error=message,
            reference_score=0.0,
            detail=_for_top_report(report),
            artefacts=self._artefacts(report),
        )

    def _report(self, graded: Graded) -> reports.Report:
        # Until git has reversed it, the mask stands in for a gold patch.
        patch = self._patch or self._task.mask.encode() if self._item.data.gold else self._patch
        return reports.attempt_report(self._item.attempt, patch, graded.runs, self._task.repo)

    @property
    def _folder(self) -> str:
        return f"eval_outputs/{self._item.id}/attempt-{self._item.attempt}"

    def _artefacts(self, report: reports.Report) -> Artefacts:
        files = {_LOG: self._encoded_log(), "report.json": report.encode(self._item.id)}
        return Artefacts(self._folder, self._files | files)

    def _encoded_log(self) -> bytes:
        return "".join(f"{entry}\n" for entry in self._log).encode(errors="replace")


def _for_top_report(report: reports.Report) -> dict[str, object]:
    return {
        "reference_pass_rate": report.pass_rate,
        "patch_exists": report.patch_exists,
        "patch_applied": report.patch_successfully_applied,
    }
