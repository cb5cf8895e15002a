"""`run.json`: what a run is, and whether a command that names its folder is the same run."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from engine.api.records import Decision
from engine.errors import InputError

FORMAT = 1


class Observed(Struct, kw_only=True, omit_defaults=True):
    """What a model's replies have shown."""

    answered_by: list[str] = []
    """The names that the server gave for the model that answered."""
    starts_in_reasoning: bool = False
    """Its chat template opens the reasoning, so that replies have only the closing marker."""
    notes: dict[str, str] = {}
    """Notes for the summary, by topic."""


class Manifest(Struct, kw_only=True):
    format: int = FORMAT
    benchmark: str
    source: str | None = None
    """For a benchmark that was loaded from a file, `FILE.py:NAME`."""
    options: dict[str, Any]
    identity: dict[str, Any]
    models: list[str] = []
    """The chat models, in order, each as `provider/name`."""
    endpoints: dict[str, list[str]] = {}
    """Every address that each model has been reached at."""
    dropped: dict[str, list[str]] = {}
    """For each model, the default parameters that were left out because it refused them."""
    observed: dict[str, Observed] = {}
    extra_bodies: list[str] = []
    """If any model has extra fields, a digest of each one's. A provider's may hold a secret."""
    default_cap: int | None = None
    """The default `max_tokens`. It is unset in folders of release 0.1, where benchmarks set it."""
    cap_raised_at: float | None = None
    """A result from before this time is out of date if one of its replies was cut off."""
    marker_changed_at: float | None = None
    """Every result from before this time was read with another `reasoning_end`."""
    revisions: dict[str, str] = {}
    skipped: dict[str, int] = {}
    layouts: list[str] = []
    """How the rows were understood, where that is not the benchmark's own layout."""
    reads_whole_rows: bool = False
    """False if release 0.1 began the run. It showed a model less of some rows than we do."""
    unshown: list[str] = []
    """What is left out of the rows for that reason."""
    versions: dict[str, str] = {}
    cheapest_first: list[int] = []
    """The numbers of several chat models in the order of their prices, which a replay needs."""
    decision: Decision | None = None

    def resume_from(self, earlier: "Manifest", folder: Path) -> None:
        """Copy what the earlier manifest recorded. Raises if it is that of a different run."""
        before = {"benchmark": earlier.benchmark, **earlier.identity}
        now = {
            "benchmark": self.benchmark,
            **msgspec.json.decode(msgspec.json.encode(self.identity)),
        }
        # Only names that both know: a later release may add an option.
        for name in now:
            if name in before and before[name] != now[name]:
                change = _change(name, before[name], now[name])
                raise InputError(
                    f"{folder} holds a run whose `{name}` is {change}; "
                    "use another --out, or the same options"
                )
        self.dropped = earlier.dropped
        for model, addresses in earlier.endpoints.items():
            self.endpoints[model] = list(dict.fromkeys(addresses + self.endpoints.get(model, [])))


class _Format(Struct):
    format: int


def read_manifest(folder: Path) -> Manifest:
    path = folder / "run.json"
    try:
        content = path.read_bytes()
        if (found := msgspec.json.decode(content, type=_Format).format) > FORMAT:
            raise InputError(f"{folder} has format {found}; upgrade the engine to open it")
        return msgspec.json.decode(content, type=Manifest)
    except OSError as error:
        if any(folder.glob("*/run.json")):
            raise InputError(f"{folder} holds several runs: name one, or {folder}/*") from error
        raise InputError(f"{folder} is not a run's folder: run.json: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise InputError(f"{path} was not written by the engine: {error}") from error


def versions() -> dict[str, str]:
    return {"async-eval-engine": version("async-eval-engine"), "python": platform.python_version()}


def _change(name: str, before: object, now: object) -> str:
    """The built-in judges record only a digest of their prompt, which tells a user nothing."""
    if name == "prompt" and re.fullmatch("[0-9a-f]{32}", str(before)):
        return "worded differently, as after a change to its template"
    return f"{before!r}, not {now!r}"
