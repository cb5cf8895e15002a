"""A run that a command is about to make, with its title and its folder."""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from engine import plugins
from engine.api import options
from engine.api.benchmark import Benchmark
from engine.digests import digest
from engine.errors import InputError
from engine.storage import upgrade
from engine.storage.folder import is_run, read_manifest
from engine.storage.suite import Place

RUNS = Path("runs")


class Planned(Struct, frozen=True):
    title: str
    benchmark: Benchmark
    out: Path
    race: int | None = None
    """The number of the [[run]] whose cells race each other, if this is one of them."""
    is_named: bool = False
    """The user chose its folder, or the one that holds those of its matrix."""
    is_exact: bool = False
    """The user chose this very folder."""
    place: Place | None = None
    """Where it stands in a suite's grid."""
    rival: "Planned | None" = None
    """The run whose answers it plays against, and which must therefore end first."""


def plan_run(
    name: str,
    benchmark: Benchmark,
    out: Path | None,
    root: Path | None = None,
    cell: Mapping[str, Any] | None = None,
) -> Planned:
    """A `cell` of a matrix gets a title and a folder that differ from those of the others."""
    name, kind = name.rpartition(".py:")[2], type(benchmark)
    recorded, declared = options.recorded(benchmark), options.fields(kind)
    models = recorded.get("model") or []
    base = " ".join([name, *([models] if isinstance(models, str) else models)])
    varied = {options.spellings(kind)[key.replace("-", "_")]: key for key in cell or ()}
    # What may change in a folder does not name it, unless that is how the cells differ.
    naming = {
        key: _relative_to_project(recorded[key])
        for key, field in declared.items()
        if field.option.role in ("identity", "input") or key in varied
    }
    values = (f"{varied[key]}={naming[key]}" for key in varied if key != "model")
    title = " ".join([base, *values])
    if out and not cell:
        folder = out
    elif out:
        folder = _or_earlier(out / _slug(title.partition(" ")[2], cell), benchmark, naming)
    else:
        # Only what differs from the defaults, so that a new option renames nothing.
        chosen = {k: v for k, v in naming.items() if getattr(benchmark, k) != declared[k].default}
        folder = (not root and benchmark.default_folder()) or _or_earlier(
            (root or RUNS) / _slug(base, chosen), benchmark, naming
        )
    # The score of a run with a responder is that model's, so the title names it.
    for key, field in declared.items():
        if field.option.is_subject and isinstance(recorded[key], str) and key not in varied:
            title += f" {key}={recorded[key]}"
    return Planned(title, benchmark, folder, is_named=bool(out), is_exact=folder == out)


def _or_earlier(folder: Path, benchmark: Benchmark, naming: Mapping[str, Any]) -> Path:
    if folder.exists():
        return folder
    name, cap = (
        plugins.name_of("benchmarks", type(benchmark)),
        getattr(benchmark, "max_tokens", None),
    )
    return upgrade.earlier_folder(folder, name, naming, cap) or folder


def _relative_to_project(recorded: object) -> object:
    """Make paths relative, so that a moved project finds its runs and does not pay again."""
    if isinstance(recorded, list):
        return list(map(_relative_to_project, recorded))
    if not isinstance(recorded, str):
        return recorded
    return recorded.removeprefix(f"{Path.cwd()}/").rstrip("/")


def placed(run: Planned, place: Place, rival: Planned | None) -> Planned:
    """A judge's folder is named for the model under test, and not for the judge."""
    out = run.out
    if not run.is_named and getattr(run.benchmark, "model", None) != place.model:
        out = out.with_name(_slug(f"{run.title.partition(' ')[0]} {place.model}", out.name))
    title = f"{place.model} on {place.name}"
    return replace(run, title=title, out=out, place=place, rival=rival)


def _slug(title: str, identity: object) -> str:
    """A folder's name: readable, safe whatever the title holds, and distinct."""
    words = re.sub(r"[^A-Za-z0-9.=_]+", "-", title)[:80].strip("-.")
    return f"{words}-{digest(identity)[:8]}"


def _apart(run: Planned) -> Planned:
    """The folder that they would share stays with the run that is in it already."""
    scoring = options.recorded(run.benchmark, "scoring")
    if is_run(run.out) and scoring.items() <= read_manifest(run.out).options.items():
        return run
    return beside(run, scoring)


def beside(run: Planned, difference: object) -> Planned:
    return replace(run, out=run.out.with_name(f"{run.out.name}-{digest(difference)[:4]}"))


def in_own_folders(runs: list[Planned]) -> list[Planned]:
    """Runs that differ only in options which name no folder, such as the token limit, get more."""
    sharing = Counter(run.out for run in runs if not run.is_named)
    runs = [_apart(run) if sharing[run.out] > 1 else run for run in runs]
    seen: dict[Path, Planned] = {}
    for run in runs:
        if (other := seen.setdefault(run.out.resolve(), run)) is not run:
            raise InputError(f"`{other.title}` and `{run.title}` would share {run.out}; set `out`")
    return runs
