"""A local model's settings, and the checks that need no weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from adapters.local.templates import named_template
from engine.api.models import ModelSpec
from engine.errors import EngineError, InputError, describe

Side = Literal["left", "right"]


class Settings(Struct, frozen=True, kw_only=True):
    """How to load a local model. A benchmark sets those that it has options for."""

    model: str
    revision: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    seed: int = 0

    chat_template: str | None = None
    force_chat_template: bool = False
    fallback_template: str | None = None
    """For a model that has no template from its tokenizer, the user or its recipe."""
    max_length: int | None = None
    truncation_side: Side | None = None

    torch_dtype: str | None = None
    attn_implementation: str | None = None
    quantized: bool | None = None
    leaderboard_precision: Literal["8 bits", "float16"] | None = None
    """The default on a GPU where published scores are reproduced. Otherwise it is the model's."""

    recipe: Any = None
    head_output: int | None = None
    allow_pairwise: bool = True
    ref_model: str | None = None
    ref_free_type: Literal["sum", "avg", "norm"] | None = None

    batch_size: int | None = None
    num_gpus: int = 1
    vllm_gpu_util: float = 0.9

    @property
    def is_dpo(self) -> bool:
        return bool(self.ref_model or self.ref_free_type)


def checked_settings(spec: ModelSpec) -> Settings:
    given = {key: spec.settings[key] for key in Settings.__struct_fields__ if key in spec.settings}
    for key in ("tokenizer", "ref_model"):
        given[key] = given.get(key) and _located(given[key])
    settings = Settings(model=_located(spec.name), **given)
    if settings.chat_template:
        named_template(settings.chat_template)
    return settings


def _located(name: str) -> str:
    """The libraries would take a mistyped folder for a malformed Hub id."""
    if not name.startswith(("/", ".", "~")):
        return name
    if not (folder := Path(name).expanduser()).is_dir():
        raise InputError(f"{name}: no such folder")
    return str(folder)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any failure to load a model into an `InputError`."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:  # the libraries, and a model's own code, raise every kind
        reason = " ".join(describe(error).split())
        if "trust_remote_code=True" in reason:
            reason = "it brings its own code; read that, then add --trust-remote-code"
        raise InputError(f"{name} cannot be loaded: {reason}") from error
