"""The `ifeval` package's JSON configuration."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Self

import msgspec

from engine.errors import InputError
from engine.files import read_text

log = logging.getLogger("engine")

_OUR_NAMES = {"input_data_path": "dataset", "input_response_path": "responses"}


@dataclass
class Config:
    """Settings under the package's names. Keys that it does not know are kept in `extra`."""

    strict_mode: bool = True
    input_data_path: str | None = None
    input_response_path: str | None = None
    output_dir: str | None = None
    language: str = "en"
    verbose: bool = False
    pass_k_hard: bool = False
    pass_k: int | None = None
    extra: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        config = cls()
        for key, value in config_dict.items():
            config[key] = value
        return config

    def to_dict(self) -> dict[str, Any]:
        settings = asdict(self)
        extra = settings.pop("extra")
        return {**settings, **extra}

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key in {each.name for each in fields(self)}:
            setattr(self, key, value)
        else:
            self.extra[key] = value


def read_options(path: Path) -> dict[str, Any]:
    """A configuration file, as the benchmark's options."""
    try:
        written = msgspec.json.decode(read_text(path), type=dict[str, Any])
        config = msgspec.convert(written, Config, strict=False)
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: {error}") from None
    settings = asdict(config)
    for key in sorted(written.keys() - settings.keys()):
        log.warning("%s: ignoring the unknown key %r", path, key)
    del settings["strict_mode"], settings["extra"]  # the package uses neither
    return {
        _OUR_NAMES.get(key, key): value
        for key, value in settings.items()
        if value not in (None, "")
    }
