"""Finds the runs that a command names, and gives each a short name of its own."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath

from engine.api.descriptions import as_text
from engine.storage.folder import SavedRun, is_run

_NAMED_BY_THE_ENGINE = re.compile(r".+-[0-9a-f]{8}")
_LONGEST_SETTING = 32
_DEEPEST_RUN = 3


def runs_in(paths: Iterable[Path]) -> list[Path]:
    """A folder that holds runs stands for them all."""
    return [run for path in paths for run in [*_runs_under(path, _DEEPEST_RUN)] or [path]]


def _runs_under(folder: Path, levels: int) -> Iterator[Path]:
    if is_run(folder):
        yield folder
    elif levels:
        for each in sorted(folder.glob("*/")):
            yield from _runs_under(each, levels - 1)


def names_of(runs: Sequence[SavedRun]) -> list[str]:
    """Each run's model, or else that with its settings or its folder, or else its path."""
    names = [run.model for run in runs]
    settings = [_with_settings(run, [r for r in runs if r.model == run.model]) for run in runs]
    for longer in (settings, [run.title for run in runs], [str(run.path) for run in runs]):
        counts = Counter(names)
        names = [name if counts[name] == 1 else longer[n] for n, name in enumerate(names)]
    return names


def _with_settings(run: SavedRun, alike: Sequence[SavedRun]) -> str:
    """A matrix's cell as its model and the options that set it apart, or else the run's title."""
    differing = [
        f"{name}={shortened(as_text(value))}"
        for name, value in run.manifest.options.items()
        if value is not None and name != "model"
        if any(other.manifest.options.get(name) != value for other in alike)
    ]
    if len(differing) > 3 or not _NAMED_BY_THE_ENGINE.fullmatch(run.path.name):
        return run.title
    return f"{run.model} ({', '.join(differing)})" if differing else run.model


def shortened(value: str) -> str:
    if PurePath(value).is_absolute():
        return PurePath(value).name
    return textwrap.shorten(value, _LONGEST_SETTING, placeholder="…")
