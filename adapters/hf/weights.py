"""Weights on the leased GPUs or the CPU, in the dtype and precision that the options ask for."""

import gc
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import torch
import transformers

from adapters.hf import gated
from adapters.hf.batching import Batcher, Limits, PackingBatcher
from adapters.hf.heads import ARCHITECTURES, load_with_head, written_config
from adapters.hf.recipes import GATED, Head, Recipe
from adapters.local.settings import Settings, Side, loading
from adapters.local.tokens import Encoded
from engine.errors import InputError
from engine.plugins import require_extra
from engine.scheduling.gpus import Gpus, visible_gpus
from engine.threads import in_thread

M = TypeVar("M")

log = logging.getLogger("engine")

_LLAMA_3 = re.compile(r"[lL]lama-?3|LLaMA3")  # which 8-bit weights are known to spoil
_POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe")


class Weights:
    """Loads a run's models, and owns their memory. Making one blocks, as do its methods."""

    def __init__(self, settings: Settings, gpus: Gpus) -> None:
        self.settings = settings
        if gpus and not torch.cuda.is_available():
            log.info("This build of torch cannot use a GPU, so %s runs on the CPU", settings.model)
            gpus = ()
        self._ordinals = [visible_gpus().index(gpu) for gpu in gpus]
        self._models: list[Any] = []
        self.setup: dict[str, Any] = {"device": "cuda" if gpus else "cpu"}

    def load(self, name: str, revision: str | None, recipe: Recipe) -> Any:
        with loading(name):
            loaded = _loader(recipe, name, revision)(
                name, revision=revision, output_loading_info=True, **self._arguments(recipe)
            )
        model, report = loaded if isinstance(loaded, tuple) else (loaded, {})
        if isinstance(recipe.loader, str | Head):  # a function may hand over a model in use
            self._models.append(model)
        if missing := sorted(report.get("missing_keys", ())):
            raise InputError(
                f"{name} has no weights for `{missing[0]}`, so its output would be random; "
                "a DPO model needs --ref-model or --ref-free-type, and an unusual head --recipe"
            )
        if hasattr(model, "config"):
            model.config.use_cache = False  # generation asks for its cache by itself
        self.setup["dtype"] = str(getattr(model, "dtype", "unknown")).removeprefix("torch.")
        return model.eval()

    def limits(self, *, pads: bool = True) -> Limits:
        """A CPU pays for every token of padding, while a GPU gains most from large batches."""
        tokens, fill = (16384, 0.5) if self._ordinals else (2048, 0.9)
        return Limits(tokens=tokens, texts=self.settings.batch_size, fill=fill if pads else 1.0)

    def packing_batcher(
        self, run: Callable[[list[Encoded]], list[float]]
    ) -> Batcher[Encoded, float]:
        """A CPU is fastest on rows that fit its cache, and a GPU on long ones."""
        usual, most = (16384, 32768) if self._ordinals else (1024, 8192)
        return PackingBatcher(run, Limits(tokens=most, texts=self.settings.batch_size), usual)

    def owns(self, model: Any) -> bool:
        return any(model is own for own in self._models)

    @property
    def is_exact(self) -> bool:
        """Whether the order of the arithmetic changes a score by next to nothing."""
        return self.setup["dtype"] in ("float32", "float64") and not self.setup["quantized"]

    def free(self) -> None:
        """Whoever leases the GPUs next needs their memory, whatever still refers to a model."""
        for tensor in (tensor for model in self._models for tensor in model.parameters()):
            tensor.data = tensor.data.new_empty(0)
        if self._ordinals:
            gc.collect()
            torch.cuda.empty_cache()

    def _arguments(self, recipe: Recipe) -> dict[str, Any]:
        settings, dtype = self.settings, self._dtype(recipe)
        arguments = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
        if settings.attn_implementation:
            arguments["attn_implementation"] = settings.attn_implementation
        self.setup["quantized"] = self._is_quantized(recipe, dtype)
        if self.setup["quantized"]:
            require_extra("models", "bitsandbytes", otherwise="add --not-quantized")
            arguments["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
        return arguments | self._placement()

    def _dtype(self, recipe: Recipe) -> str:
        asked = self.settings.torch_dtype
        if recipe.dtype and asked and asked != recipe.dtype:
            log.info(
                "The recipe for %s sets %s, so %s is not used", recipe.name, recipe.dtype, asked
            )
        on_gpu = "float16" if self.settings.leaderboard_precision else "auto"
        # Most CPUs only emulate 16-bit arithmetic, which is many times slower.
        return recipe.dtype or asked or (on_gpu if self._ordinals else "float32")

    def _is_quantized(self, recipe: Recipe, dtype: str) -> bool:
        if self.settings.quantized is not None:
            return self.settings.quantized
        is_spared = dtype == "bfloat16" or _LLAMA_3.search(self.settings.model)
        is_usual = recipe.quantized and self.settings.leaderboard_precision == "8 bits"
        return bool(is_usual and self._ordinals and not is_spared)

    def _placement(self) -> dict[str, Any]:
        if len(self._ordinals) < 2:
            return {"device_map": {"": self._ordinals[0] if self._ordinals else "cpu"}}
        free = {ordinal: torch.cuda.mem_get_info(ordinal)[0] for ordinal in self._ordinals}
        return {"device_map": "auto", "max_memory": free}


@asynccontextmanager
async def serving(
    settings: Settings, gpus: Gpus, build: Callable[[Weights], tuple[M, Batcher[Any, Any]]]
) -> AsyncIterator[M]:
    """Build a model in a worker thread, run its batches, and free its memory at the end."""
    thread = anyio.CapacityLimiter(1)  # loading can take minutes
    weights = await in_thread(Weights, settings, gpus, limiter=thread)
    try:
        with loading(settings.model):
            model, batcher = await in_thread(build, weights, limiter=thread)
        async with batcher.running():
            yield model
    finally:
        with anyio.CancelScope(shield=True):
            await in_thread(weights.free, limiter=thread)


def _loader(recipe: Recipe, name: str, revision: str | None) -> Callable[..., Any]:
    loader = recipe.loader
    if loader == Recipe().loader:
        loader = ARCHITECTURES.get(written_config(name, revision).get("model_type", ""), loader)
    if loader == GATED:
        return gated.load
    if isinstance(loader, Head):
        return partial(load_with_head, loader)
    load: Callable[..., Any]
    load = getattr(transformers, loader).from_pretrained if isinstance(loader, str) else loader
    return load


@contextmanager
def inference() -> Iterator[None]:
    """No gradients, and one name for running out of memory on any device."""
    try:
        with torch.inference_mode():
            yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            error.__traceback__ = None
            raise MemoryError from None
        raise


def padded(rows: Sequence[list[int]], pad: int, side: Side, model: Any) -> dict[str, Any]:
    """A model's inputs."""

    def stack(lists: Sequence[list[int]], filler: int) -> Any:
        tensors = [torch.tensor(row) for row in lists]
        stacked = torch.nn.utils.rnn.pad_sequence(tensors, True, filler, side)
        return stacked.to(next(model.parameters()).device)

    masks = [[1] * len(row) for row in rows]
    return {"input_ids": stack(rows, pad), "attention_mask": stack(masks, 0)}


def position_limit(model: Any) -> int | None:
    """The longest input, for a model that looks positions up in a table. Others have no hard end.

    On a GPU, a look-up past the end would ruin the whole process rather than one item.
    """
    for name, module in model.named_modules():
        if name.endswith(_POSITION_TABLES) and isinstance(module, torch.nn.Embedding):
            reserved = 0 if module.padding_idx is None else module.padding_idx + 1
            return int(module.num_embeddings - reserved - getattr(module, "offset", 0))
    return None
