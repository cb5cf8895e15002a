"""An agent's predictions, and what the files around them say about the data set."""

import re
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType

from engine.datasets.rows import Data, Dataset, Row
from engine.errors import InputError
from engine.files import read_text, read_toml

_LATEST_REVISION = "v1.1"
_REVISION_BEFORE_IT_WAS_RECORDED = "v1.0"
_ATTEMPT = re.compile(r"[1-9][0-9]{0,8}(\.0)?|None|nan|")  # tables write 2.0, and NaN for none


class _TestResult(Struct, frozen=True):
    git_patch: str | None = ""


class Prediction(Struct, frozen=True):
    instance_id: str
    model_patch: str | UnsetType | None = UNSET
    test_result: _TestResult | None = None
    n_attempt: int | float | str | None = None
    success: bool | float | str | None = None

    def __post_init__(self) -> None:
        if not _ATTEMPT.fullmatch(str(self.n_attempt)):
            raise ValueError(f"`n_attempt` must be a whole number from 1, not {self.n_attempt!r}")

    @property
    def has_failed(self) -> bool:
        return str(self.success).lower() in ("false", "0", "0.0")

    @property
    def attempt(self) -> int:
        number = str(self.n_attempt).partition(".")[0]
        return int(number) if number.isdecimal() else 1

    @property
    def has_patch_field(self) -> bool:
        return self.model_patch is not UNSET or self.test_result is not None

    @property
    def patch(self) -> str | None:
        if self.model_patch is not UNSET:
            return self.model_patch
        return self.test_result.git_patch if self.test_result else ""


class Inference(Struct, frozen=True):
    """What `run_metadata.json` says of the run that made the predictions."""

    white_box: Any = False
    dataset_revision: str | None = None


class _DatasetTable(Struct):
    revision: str = ""


class _Config(Struct):
    env_vars: dict[str, Any] = {}
    dataset: _DatasetTable = msgspec.field(default_factory=_DatasetTable)


async def read_predictions(data: Data, dataset: Dataset) -> AsyncIterator[Row[Prediction]]:
    """Read the predictions. A row may lack a patch, but a file in which all do is refused."""
    row, has_any = None, False
    async for row in data.rows(dataset, Prediction, keyed=("instance_id", "model_patch")):
        has_any |= row.value.has_patch_field or row.value.has_failed
        yield row
    if row and not has_any:
        raise row.error("no row has the field `model_patch` (or `test_result.git_patch`)")


def read_inference(folder: Path | None) -> Inference:
    if folder is None or not (path := folder / "run_metadata.json").exists():
        return Inference()
    try:
        keys = msgspec.json.decode(read_text(path), type=dict[str, Any])
        if keys and not keys.get("dataset_revision"):
            keys["dataset_revision"] = _REVISION_BEFORE_IT_WAS_RECORDED
        return msgspec.convert(keys, Inference)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from None


def hub_arguments(config_path: Path | None, revision: str | None) -> dict[str, Any]:
    """The revision, token and endpoint to read the data set with."""
    config = _read_config(config_path)
    token = config.env_vars.get("HF_TOKEN")
    return {
        "revision": (revision or "").strip() or config.dataset.revision.strip() or _LATEST_REVISION,
        "token": None if token is None else str(token).strip() or False,
        "endpoint": str(config.env_vars.get("HF_ENDPOINT", "")).strip() or None,
    }


def read_ids(values: list[str]) -> set[str]:
    """Ids, each given as itself or in a .txt file of one id a line."""
    listed = (
        read_text(value).splitlines() if value.lower().endswith(".txt") else [value]
        for value in values
    )
    return {name for lines in listed for line in lines if (name := line.strip())}


def _read_config(given: Path | None) -> _Config:
    path = given or Path("config.toml")
    if not (given or path.exists()):
        return _Config()
    try:
        return msgspec.convert(read_toml(path), _Config)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {error}") from None
