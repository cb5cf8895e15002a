"""FeatureBench's options, and which predictions they select."""

from collections.abc import AsyncIterator, Iterable, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, cast

from msgspec import Meta
from msgspec.structs import replace

from checkers.featurebench import descriptions, metrics, reports, validation
from checkers.featurebench.attempt import Attempt, Caps, Submission
from checkers.featurebench.original import Originals
from checkers.featurebench.predictions import (
    Prediction,
    hub_arguments,
    read_ids,
    read_inference,
    read_predictions,
)
from checkers.featurebench.tasks import TaskRow, check_id, level_of, read_task, size_in_bytes
from engine.api.benchmark import Benchmark, CommandLine, FinishedRun, Needs
from engine.api.descriptions import Description
from engine.api.options import Count, NotNegative, Option, Positive
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores
from engine.api.sandbox import ImageSandbox
from engine.datasets.rows import Data, Dataset, Row
from engine.digests import digest
from engine.errors import InputError
from engine.storage.log import replace_file
from engine.threads import in_thread

_HUB_ID = "LiberCoders/FeatureBench"
_GOLD_FOLDER = Path("runs/gold")
_VALIDATION_FOLDER = Path("runs/validate")
_VALIDATION_RUNS = 4  # of the gold patch, to find flaky tests
_LEAST_SIZE = 6 * 2**20  # Docker refuses less memory

_Port = Annotated[int, Meta(ge=1, le=65535)]
_Rows = Mapping[str, Row[TaskRow]]


class FeatureBench(Benchmark, kw_only=True, frozen=True):
    """FeatureBench: apply an agent's patches and run each task's tests in a container.

    Example: engine run featurebench -p runs/agent/output.jsonl --split lite
    """

    predictions_path: Annotated[
        Dataset | None,
        Option("A JSONL file of predictions, or `gold`.", "input", ("-p",), written=str | None),
    ] = None
    dataset: Annotated[
        Dataset | None, Option("The tasks: a Hub id or a file.", "input", written=str | None)
    ] = _HUB_ID
    split: Annotated[str, Option("The Hub set's split: lite, fast or full.", "input")] = "full"
    data_version: Annotated[str | None, Option("The Hub set's revision.", "input")] = None
    config_path: Annotated[Path | None, Option("Instead of ./config.toml.", "input")] = None
    task_id: Annotated[list[str] | None, Option("Only these tasks.", "input")] = None
    include_failed: Annotated[bool, Option("Also rows with `success: false`.", "input")] = False
    timeout: Annotated[
        NotNegative | None, Option("Seconds for a test file, instead of the task's own.", "input")
    ] = None
    memory: Annotated[
        str | None, Option("A container's memory, as 16g (default: 3/4 of the host's).", "input")
    ] = None
    cpus: Annotated[Positive | None, Option("A container's CPUs (default: all).", "input")] = None
    processes: Annotated[Count, Option("A container's processes and threads.", "input")] = 16384
    network: Annotated[
        bool | None,
        Option("Whether tests have a network (default: if the gold patch needs it).", "input"),
    ] = None
    proxy_port: Annotated[_Port | None, Option("A proxy on the host.", "operation")] = None
    review_codes: Annotated[bool, Option("Save each patched tree.", "operation")] = False
    force_rerun: Annotated[
        list[str] | None, Option("Grade these again: ids, or .txt files of ids.", "operation")
    ] = None
    disk: Annotated[
        str | None,
        Option("What a container may write, as 20g (default: half of what is free).", "input"),
    ] = None
    remove_images: Annotated[
        bool, Option("Remove the images that this run pulls, once they are done with.", "operation")
    ] = False
    validate: Annotated[
        bool, Option("Check the tasks themselves, with the gold patch and with no change.", "input")
    ] = False

    command_line = CommandLine(
        aliases={"--n-concurrent": "n_containers"},
        sections={
            "containers": (
                *("n_containers", "timeout", "memory", "cpus", "processes", "disk"),
                *("network", "proxy_port", "remove_images"),
            )
        },
    )

    def needs(self) -> Needs:
        if self.predictions_path is None and not self.validate:
            raise InputError("`predictions_path` is required: a file, or `gold`; or use --validate")
        for name, size in (("memory", self.memory), ("disk", self.disk)):
            if size and (size_in_bytes(size) or 0) < _LEAST_SIZE:
                raise InputError(f"`{name}` must be a size such as 512m or 16g, not {size!r}")
        if self._predictions_folder and Path(str(self.predictions_path)).expanduser().is_dir():
            raise InputError(f"{self.predictions_path} is a folder: name the predictions' file")
        return Needs(sandbox="docker", hardware={"remove_images": self.remove_images})

    def identity(self) -> dict[str, Any]:
        return {**super().identity(), "validate": self.validate}

    def default_folder(self) -> Path | None:
        if self.validate:
            return _VALIDATION_FOLDER
        return _GOLD_FOLDER if self._is_gold else self._predictions_folder

    async def items(self, data: Data) -> AsyncIterator[Item[Submission]]:
        """Grouped by image, unless the caller gave the predictions, and so their order, as rows."""
        vars(self).pop("_originals", None)  # what an earlier run of this object doubted or renewed
        if not isinstance(self.predictions_path, str | PathLike | None):
            async for item in self._in_given_order(data):
                yield item
            return
        items, count = [], self.limit or 0
        async for item in self._in_given_order(data):
            items.append(item)
            if len(items) == count and not self.shuffle:
                break
        for item in _by_image(items):
            yield item

    async def evaluate(self, item: Item[Submission], ports: Ports) -> Outcome:
        attempt = Attempt(
            item, self._originals, review=self.review_codes, proxy_port=self.proxy_port
        )
        act = attempt.validate if item.data.validation_runs else attempt.evaluate
        return await act(cast(ImageSandbox, ports.sandbox))

    def summarize(self, results: Iterable[Result]) -> Scores:
        return (metrics.score_validation if self.validate else metrics.score)(results)

    def write_files(self, run: FinishedRun) -> None:
        if self.validate:
            validation.remember(run.results)
        elif run.folder:
            report = reports.top_report(run.results, self.default_folder() or run.folder)
            replace_file(run.folder / "report.json", [reports.as_json(report)])

    @classmethod
    def subsets_of(cls, result: Result) -> Mapping[str, float | None]:
        return metrics.subsets_of(result)

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        return descriptions.describe(result, data)

    @cached_property
    def _originals(self) -> Originals:
        return Originals()

    @property
    def _is_gold(self) -> bool:
        path = self.predictions_path
        return path is None or (isinstance(path, str) and path == "gold")

    @property
    def _predictions_folder(self) -> Path | None:
        if self._is_gold or not isinstance(self.predictions_path, str | PathLike):
            return None
        return Path(self.predictions_path).expanduser().parent

    async def _in_given_order(self, data: Data) -> AsyncIterator[Item[Submission]]:
        inference = await in_thread(read_inference, self._predictions_folder)
        again = await in_thread(read_ids, self.force_rerun or [])
        rows = await self._task_rows(data, self.data_version or inference.dataset_revision)
        for _ in again - rows.keys():
            data.skip("named by --force-rerun, but not in the data set")
        metadata: dict[str, dict[str, str]] = {}
        async for prediction, origin in self._selected(data, rows):
            name = prediction.instance_id
            submission = self._submission(rows[name], prediction, inference.white_box is True)
            if name not in metadata:
                metadata[name] = await in_thread(self._metadata, submission)
            elif self.validate:
                continue
            task = submission.task
            yield Item(
                name,
                submission,
                attempt=1 if self.validate else prediction.attempt,
                subset=task.repo,
                group=name,
                origin=origin,
                redo=name in again,
                task=(task.mask, task.test_patch, task.test_files),
                metadata=metadata[name],
            )

    def _metadata(self, submission: Submission) -> dict[str, str]:
        """What --validate found of the task or, while validating, its cache key. This blocks."""
        key = digest((submission.task, submission.caps))
        if self.validate:
            return {"key": key}
        return {"validity": found} if (found := validation.recall(key)) else {}

    async def _task_rows(self, data: Data, revision: str | None) -> _Rows:
        hub = await in_thread(hub_arguments, self.config_path, revision)
        dataset = _HUB_ID if self.dataset is None else self.dataset
        rows: dict[str, Row[TaskRow]] = {}
        async for row in data.rows(dataset, TaskRow, split=self.split, **hub):
            if rows.setdefault(check_id(row), row) is not row:
                raise row.error(f"duplicate `instance_id` {row.value.instance_id!r}")
        return rows

    async def _selected(self, data: Data, rows: _Rows) -> AsyncIterator[tuple[Prediction, str]]:
        """The predictions to grade. Whatever else was asked for or offered is counted."""
        wanted = set(self.task_id or rows)
        unanswered = set(wanted)
        async for prediction, origin in self._predictions(data, rows):
            name = prediction.instance_id
            if self.task_id and name not in wanted:
                continue
            unanswered.discard(name)
            if name not in rows:
                data.skip("predictions for tasks that are not in the data set's split")
            elif self._is_gold and level_of(name) == 2 and not self.validate:
                data.skip("level 2 tasks, which have no gold patch")
            elif prediction.has_failed and not self.include_failed:
                data.skip("failed predictions (--include-failed grades them)")
            else:
                yield prediction, origin
        for name in unanswered:
            is_known = name in rows
            data.skip("tasks without a prediction" if is_known else "unknown ids after --task-id")

    async def _predictions(self, data: Data, rows: _Rows) -> AsyncIterator[tuple[Prediction, str]]:
        if self._is_gold or self.predictions_path is None:
            for name, task in rows.items():
                yield Prediction(name), task.origin
        else:
            async for row in read_predictions(data, self.predictions_path):
                yield row.value, row.origin

    def _submission(self, row: Row[TaskRow], prediction: Prediction, white_box: bool) -> Submission:
        task = read_task(row)
        caps = Caps(
            memory=size_in_bytes(self.memory),
            cpus=self.cpus,
            processes=self.processes,
            network=self.network,
            disk=size_in_bytes(self.disk),
        )
        return Submission(
            task=replace(task, timeout=self.timeout or task.timeout),
            patch=None if self.validate else prediction.patch,
            gold=self._is_gold or self.validate,
            white_box=white_box,
            caps=caps,
            validation_runs=_VALIDATION_RUNS if self.validate else 0,
            statement=row.value.problem_statement or "",
        )


def _by_image(items: Iterable[Item[Submission]]) -> list[Item[Submission]]:
    """The items grouped by image. Images and each one's items keep their order."""
    groups: dict[str, list[Item[Submission]]] = {}
    for item in items:
        groups.setdefault(item.data.image, []).append(item)
    return [item for group in groups.values() for item in group]
