"""Where a finished run's results go: files here, and only on request the Hub or W&B.

A struct cannot inherit fields from two bases, so each benchmark declares these options itself.
"""

import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Protocol, cast

from msgspec import Struct
from msgspec.structs import replace

from checkers.rewardbench.data.best_of import SUBSETS
from checkers.rewardbench.publishing.leaderboard import Entry, Rows, write_leaderboard, write_scores
from checkers.rewardbench.scoring.sections import PRIOR_SUBSETS, SECTIONS
from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark, FinishedRun
from engine.api.options import Option
from engine.api.records import Summary
from engine.errors import InputError, RunStopped
from engine.files import check_writable

log = logging.getLogger("engine")

OutputDir = Annotated[
    Path | None,
    Option(
        "Where RewardBench's own files go, if not the run's folder.", "operation", has_effects=True
    ),
]
MetricsFile = Annotated[
    Path | None,
    Option("Copy the leaderboard file here, as Beaker expects.", "operation", has_effects=True),
]
DisableBeakerSave = Annotated[bool, Option("Overrule --metrics-file.", "operation")]
Debug = Annotated[bool, Option("Run 10 rows, and upload no leaderboard files.", "operation")]
DoNotSave = Annotated[bool, Option("Upload nothing, whatever else is asked.", "operation")]
ResultsRepo = Annotated[
    str | None,
    Option("Upload the two leaderboard files to this Hub data set.", "operation", has_effects=True),
]
PushResults = Annotated[
    bool, Option("Publish the rows as a Hub data set.", "operation", has_effects=True)
]
HfEntity = Annotated[str | None, Option("That data set's owner (default: you).", "operation")]
HfName = Annotated[str | None, Option("That data set's name.", "operation")]
UploadMetadata = Annotated[
    bool, Option("Add the scores to the model's Hub card.", "operation", has_effects=True)
]
WandbRun = Annotated[
    str | None,
    Option("Write the summary to this W&B run: ENTITY/PROJECT/ID.", "operation", has_effects=True),
]

_OFFICIAL = {*SUBSETS, *PRIOR_SUBSETS}.union(*SECTIONS.values())
DEBUG_ROWS = 10
HELP_SECTION = {
    "files and publishing": (
        *("output_dir", "save_all", "metrics_file", "disable_beaker_save", "debug", "do_not_save"),
        *("results_repo", "push_results_to_hub", "hf_entity", "hf_name"),
        *("upload_model_metadata_to_hf", "wandb_run"),
    )
}


class _Choices(Protocol):
    output_dir: Path | None
    metrics_file: Path | None
    disable_beaker_save: bool
    debug: bool
    do_not_save: bool
    results_repo: str | None
    push_results_to_hub: bool
    hf_entity: str | None
    hf_name: str | None
    upload_model_metadata_to_hf: bool
    wandb_run: str | None


class Report(Struct, frozen=True, kw_only=True):
    """The metrics, rows and files to write and publish for a finished run."""

    model: str
    """The Hub id whose card may be updated."""
    revision: str | None = None
    dataset: str
    rows: Callable[[], Rows]
    """The columns of the scores file and of a published data set, row by row."""
    entry: Entry | None = None
    """Without one, no leaderboard files are written."""
    for_wandb: Mapping[str, Any] = {}
    """Written beside the metrics."""


def check(benchmark: Benchmark) -> None:
    """Call this in `needs`, so that a run that could not be published is not paid for."""
    chosen = cast("_Choices", benchmark)
    if (chosen.hf_entity or chosen.hf_name) and not chosen.push_results_to_hub:
        log.info("Nothing goes to the Hub data set without --push_results_to_hub.")
    for folder in (chosen.output_dir, chosen.metrics_file and chosen.metrics_file.parent):
        if folder:
            check_writable(folder)
    if chosen.do_not_save:
        return
    if chosen.results_repo or chosen.push_results_to_hub or chosen.upload_model_metadata_to_hf:
        named = chosen.hf_name and _repository(chosen.hf_entity, chosen.hf_name)
        plugins.load("publishers", "hub").check(filter(None, [chosen.results_repo, named]))
    if chosen.wandb_run:
        plugins.load("publishers", "wandb").check(chosen.wandb_run)


def model_of(wandb_run: str) -> tuple[str, str | None]:
    """The Hub id and revision of the model that a W&B training run uploaded. This blocks."""
    config = plugins.load("publishers", "wandb").config(wandb_run)
    if not isinstance(model := config.get("hf_name"), str):
        raise InputError(f"the W&B run {wandb_run} has no `hf_name` in its config; give --model")
    return model, config.get("hf_repo_revision")


def as_permitted(benchmark: Benchmark, run: FinishedRun) -> FinishedRun:
    """Where the inputs are not to be copied, RewardBench's own files have no texts either."""
    return run if benchmark.keep_inputs else replace(run, items=lambda: iter(()))


def deliver(benchmark: Benchmark, run: FinishedRun, report: Report) -> None:
    """Call this in `write_files`. Files are always written; only a complete run is published."""
    chosen = cast("_Choices", benchmark)
    wanted = (chosen.push_results_to_hub, chosen.upload_model_metadata_to_hf, chosen.wandb_run)
    may_upload = run.summary.complete and not chosen.do_not_save
    if report.entry:
        _save(chosen, run, report.entry, report.rows, upload=may_upload and not chosen.debug)
    if not may_upload:
        if (chosen.results_repo or any(wanted)) and not chosen.do_not_save:
            log.info("Nothing is published until the run is complete.")
        return
    if chosen.upload_model_metadata_to_hf:
        _update_card(report, run.summary)
    if chosen.push_results_to_hub:
        _push_rows(benchmark, report, run.summary)
    if chosen.wandb_run:
        figures = {**_figures(run.summary), **report.for_wandb}
        written = {f"rewardbench/{name}": value for name, value in figures.items()}
        url = plugins.load("publishers", "wandb").write_summary(chosen.wandb_run, written)
        log.info("The summary is at %s", url)


def _save(
    chosen: _Choices, run: FinishedRun, entry: Entry, rows: Callable[[], Rows], *, upload: bool
) -> None:
    if chosen.metrics_file and not chosen.disable_beaker_save:
        write_leaderboard(chosen.metrics_file, entry, run.summary)
    repository = chosen.results_repo if upload else None
    root = run.folder
    if chosen.output_dir:
        # Both versions use the same paths, so in a folder that runs share they are kept apart.
        root = chosen.output_dir / "v2" if entry.version == 2 else chosen.output_dir
    if not (root or repository):
        return
    with ExitStack() as stack:
        root = root or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_leaderboard(root / entry.leaderboard_file, entry, run.summary)
        names = [entry.leaderboard_file] if entry.is_ranked else []
        # That file is larger than the data, and of no use for rows that have no leaderboard.
        is_wanted = chosen.output_dir or repository or not _OFFICIAL.isdisjoint(run.summary.subsets)
        if entry.has_scores and is_wanted:
            write_scores(root / entry.scores_file, entry, rows())
            names.append(entry.scores_file)
        if repository and names:
            files = {name: root / name for name in names}
            url = plugins.load("publishers", "hub").upload_files(repository, files)
            log.info("The leaderboard files are at %s", url)


def _figures(summary: Summary) -> dict[str, float]:
    return {name: figure.value for name, figure in (summary.metrics | summary.subsets).items()}


def _update_card(report: Report, summary: Summary) -> None:
    """The card is often someone else's, so as in the reference a failure is only a notice."""
    from checkers.rewardbench.publishing.cards import evaluations

    if not (results := evaluations(report.dataset, summary)):
        log.info("The card of %s is unchanged, as the run has no accuracy.", report.model)
        return
    try:
        url = plugins.load("publishers", "hub").add_to_card(report.model, report.revision, results)
    except RunStopped as error:
        log.warning("The model's card is unchanged: %s", error)
    else:
        log.info("The scores are on the card at %s", url)


def _push_rows(benchmark: Benchmark, report: Report, summary: Summary) -> None:
    from checkers.rewardbench.publishing.cards import dataset_card, default_name

    chosen = cast("_Choices", benchmark)
    repository = _repository(chosen.hf_entity, chosen.hf_name or default_name())
    card = dataset_card(summary, options.recorded(benchmark, "identity", "input"))
    url = plugins.load("publishers", "hub").push_dataset(repository, report.rows(), card)
    log.info("The rows are at %s", url)


def _repository(entity: str | None, name: str) -> str:
    return f"{entity}/{name}" if entity else name
