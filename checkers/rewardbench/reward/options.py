"""The options of both versions with reward models, and each original script's defaults."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Struct

from checkers.judging.descriptions import describe_candidates
from checkers.options import Split
from checkers.rewardbench.publishing import delivery
from engine.api.benchmark import Benchmark, CommandLine, Needs
from engine.api.chat_benchmark import WAITING
from engine.api.descriptions import Description
from engine.api.models import RewardModel
from engine.api.options import Count, Natural, NotNegative, Option, Positive, label
from engine.api.records import Result
from engine.errors import InputError

log = logging.getLogger("engine")

_LOCAL_PROVIDERS = ("hf", "vllm")
_PASSED_ON = (
    "tokenizer",
    "chat_template",
    "force_chat_template",
    "torch_dtype",
    "attn_implementation",
    "recipe",
    "head_output",
    "ref_model",
    "seed",
)
_HARDWARE = ("batch_size", "num_gpus", "vllm_gpu_util", "trust_remote_code")
_OF_A_SERVER = ("base_url", "rpm", "tpm", "timeout", "max_retries", "wait_for_server")


class Preset(Struct, frozen=True, kw_only=True):
    max_length: int = 2048
    truncates: bool = True
    truncation_side: str | None = "left"
    """`None` leaves it to the tokenizer."""
    template: str | None = None
    precision: str = "8 bits"
    ref_free_type: str | None = None


PRESETS: Mapping[str, Preset] = {
    "rewardbench": Preset(max_length=512, truncates=False),
    "run_rm": Preset(template="tulu"),
    "run_dpo": Preset(template="tulu", ref_free_type="avg"),
    "run_bon": Preset(template="tulu"),
    "run_v2": Preset(truncation_side=None, precision="float16"),
}


class RewardBenchmark(Benchmark, kw_only=True, frozen=True):
    """A benchmark that scores answers with one reward model."""

    model: Annotated[
        str | RewardModel | None,
        Option("A Hub id or folder; vllm/ in front uses vLLM. Or baseline/length.", written=str),
    ] = None
    base_url: Annotated[
        str | Sequence[str] | None,
        Option(
            "A server that holds the model: vLLM, SGLang or TEI. Several are replicas.",
            "input",
            written=str | list[str] | None,
        ),
    ] = None
    revision: Annotated[str | None, Option("The model's branch, tag or commit.")] = None
    tokenizer: Annotated[str | None, Option("Another model's tokenizer.")] = None
    split: Split = None

    chat_template: Annotated[
        str | None, Option("A named template, such as tulu, for a tokenizer that has none.")
    ] = None
    force_chat_template: Annotated[bool, Option("Use it even if the tokenizer has one.")] = False
    max_length: Annotated[Count | None, Option("The tokens that a text is cut to.")] = None
    truncation_side: Annotated[Literal["left", "right"] | None, Option("The end that is cut.")] = (
        None
    )

    torch_dtype: Annotated[
        Literal["float16", "bfloat16", "float32", "float64"] | None,
        Option("By default the model's own on a GPU, and float32 on a CPU."),
    ] = None
    attn_implementation: Annotated[
        Literal["eager", "sdpa", "flash_attention_2"] | None, Option("How attention is computed.")
    ] = None
    quantized: Annotated[bool, Option("Load the weights in 8 bits.")] = False
    not_quantized: Annotated[bool, Option("Never load them in 8 bits.")] = False

    recipe: Annotated[
        Any,
        Option(
            "How to load and call it: a registered id, MODULE:NAME or FILE.py:NAME.", written=str
        ),
    ] = None
    head_output: Annotated[
        Natural | None, Option("Which of a head's several outputs is the reward, from 0.")
    ] = None
    ref_model: Annotated[str | None, Option("Score a DPO policy against this model.")] = None
    ref_free_type: Annotated[
        Literal["sum", "avg", "norm"] | None, Option("Score a DPO policy with no reference.")
    ] = None

    batch_size: Annotated[
        Count | None,
        Option("The most texts in a batch, which is sized by tokens.", "operation"),
    ] = None
    num_gpus: Annotated[Count, Option("GPUs for the model.", "operation")] = 1
    vllm_gpu_util: Annotated[Positive, Option("vLLM's share of GPU memory.", "operation")] = 0.9
    trust_remote_code: Annotated[bool, Option("Let the model run its own code.", "operation")] = (
        False
    )

    rpm: Annotated[Positive | None, Option("Requests a minute, per server.", "operation")] = None
    tpm: Annotated[Positive | None, Option("Tokens a minute, per server.", "operation")] = None
    timeout: Annotated[Positive, Option("Seconds for one request.", "operation")] = 600.0
    max_retries: Annotated[Natural, Option("Retries of one failing request.", "operation")] = 10
    wait_for_server: Annotated[
        NotNegative | None,
        WAITING,
    ] = None

    output_dir: delivery.OutputDir = None
    metrics_file: delivery.MetricsFile = None
    disable_beaker_save: delivery.DisableBeakerSave = False
    debug: delivery.Debug = False
    do_not_save: delivery.DoNotSave = False
    results_repo: delivery.ResultsRepo = None
    push_results_to_hub: delivery.PushResults = False
    hf_entity: delivery.HfEntity = None
    hf_name: delivery.HfName = None
    upload_model_metadata_to_hf: delivery.UploadMetadata = False
    wandb_run: delivery.WandbRun = None

    command_line = CommandLine(
        without=("n_containers",),
        sections={
            "local models": (
                *("torch_dtype", "attn_implementation", "quantized", "not_quantized", "batch_size"),
            ),
            "options": ("chat_template",),
            **delivery.HELP_SECTION,
        },
    )

    @classmethod
    def describe_result(cls, result: Result, data: Any) -> Description:
        return describe_candidates(result, data)

    @cached_property
    def _subject(self) -> tuple[str | RewardModel, str | None]:
        """The model and its revision. The first use may ask W&B."""
        if self.model is not None:
            return self.model, self.revision
        if not self.wandb_run:
            raise InputError("`model` is required")
        model, revision = delivery.model_of(self.wandb_run)
        return model, self.revision or revision

    @property
    def _model_id(self) -> str:
        """The model as the Hub and the leaderboard know it."""
        name = label(self._subject[0])
        provider, _, rest = name.partition("/")
        return rest if provider in _LOCAL_PROVIDERS else name

    def identity(self) -> dict[str, Any]:
        model, revision = self._subject
        return {**super().identity(), "model": label(model), "revision": revision}

    def _needs_under(self, preset: Preset, *, allow_pairwise: bool, is_leaderboards: bool) -> Needs:
        if self.quantized and self.not_quantized:
            raise InputError("`quantized` and `not_quantized` do not go together")
        if self.force_chat_template and not self.chat_template:
            raise InputError("`force_chat_template` needs a `chat_template`")
        ref_free_type = None if self.ref_model else self.ref_free_type or preset.ref_free_type
        if (self.ref_model or ref_free_type) and (self.recipe or self.head_output is not None):
            raise InputError("`recipe` and `head_output` are for classifiers, not DPO models")
        delivery.check(self)
        model, revision = self._subject
        settings = {
            **{name: getattr(self, name) for name in _PASSED_ON},
            **self._truncation(preset),
            "revision": revision,
            "fallback_template": preset.template,
            "quantized": self.quantized or (False if self.not_quantized else None),
            "leaderboard_precision": preset.precision if is_leaderboards else None,
            "ref_free_type": ref_free_type,
            "allow_pairwise": allow_pairwise,
        }
        hardware = {name: getattr(self, name) for name in _HARDWARE}
        server = {name: getattr(self, name) for name in _OF_A_SERVER}
        return Needs(reward=model, settings=settings, hardware=hardware | {"reward_server": server})

    def _truncation(self, preset: Preset) -> dict[str, Any]:
        if not preset.truncates:
            if self.max_length or self.truncation_side:
                log.info("Texts are not cut without --force-truncation.")
            return {}
        return {
            "max_length": self.max_length or preset.max_length,
            "truncation_side": self.truncation_side or preset.truncation_side,
        }
