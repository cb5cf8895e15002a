"""Weights & Biases: an existing run's configuration and summary."""

from collections.abc import Mapping
from typing import Any

from engine.errors import InputError, RunStopped, describe
from engine.plugins import require_extra


def check(path: str) -> None:
    """Refuse a run that cannot be reached."""
    _find(path)


def config(path: str) -> Mapping[str, Any]:
    return dict(_find(path).config)


def write_summary(path: str, values: Mapping[str, Any]) -> str:
    """Add to the run's summary, and return the run's address."""
    try:
        run = _client().run(path)
        run.summary.update(dict(values))
        return str(run.url)
    except Exception as error:  # the library raises many unrelated kinds
        raise RunStopped(f"cannot write to the W&B run {path}: {describe(error)}") from error


def _find(path: str) -> Any:
    try:
        return _client().run(path)
    except InputError:
        raise
    except Exception as error:  # the library raises many unrelated kinds
        raise InputError(f"cannot read the W&B run {path}: {describe(error)}") from error


def _client() -> Any:
    require_extra("wandb", "wandb")
    import wandb

    return wandb.Api()
