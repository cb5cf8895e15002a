"""The options of a model that writes the answers which a panel then judges."""

from collections.abc import Mapping
from functools import cached_property
from os import PathLike
from typing import Annotated, Any

from msgspec.structs import replace

from checkers.judging.panel import Panel
from checkers.judging.template import text_or_file
from checkers.responses.source import Responses
from engine.api.benchmark import Needs, Responder
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.models import ChatModel
from engine.api.options import Count, NotNegative, Option, Positive
from engine.api.second_model import second_model
from engine.datasets.rows import Dataset
from engine.digests import digest

_PREFIX = "generate_"


class AnsweringPanel(Panel, kw_only=True, frozen=True):
    """A panel that may judge the answers of a model that it asks first."""

    generate: Annotated[
        str | ChatModel | None,
        Option(
            "A model that first writes the answers to judge.",
            written=str | None,
            is_subject=True,
            value_name="MODEL",
        ),
    ] = None
    generate_base_url: Annotated[str | None, Option("That model's server.", "input")] = None
    generate_system: Annotated[
        str | PathLike[str] | None,
        Option("Its system message, or that message's file.", "input", written=str | None),
    ] = None
    generate_max_tokens: Annotated[Count | None, Option("Its token limit.", "scoring")] = None
    generate_temperature: Annotated[NotNegative | None, Option("Its temperature.")] = None
    generate_fixed_temperature: Annotated[
        bool | None,
        Option("Ask it at temperature 0, or at 1 for several samples.", "input"),
    ] = None
    generate_top_p: Annotated[Positive | None, Option("Its share for nucleus sampling.")] = None
    generate_reasoning_effort: Annotated[str | None, Option("Its reasoning effort.")] = None
    generate_extra_body: Annotated[
        str | Mapping[str, Any] | None,
        Option(
            "More fields for its requests, as JSON.",
            written=str | dict[str, Any] | None,
            may_hold_secrets=True,
            value_name="JSON",
        ),
    ] = None
    generate_reasoning_end: Annotated[
        str | None, Option("The text that ends its reasoning.", value_name="TEXT")
    ] = None
    generate_samples: Annotated[
        Count | None, Option("Its answers to each prompt (default: 1).", "operation")
    ] = None
    generate_price: Annotated[
        str | tuple[float, ...] | None,
        Option("The answering model's IN,OUT.", "operation", value_name="IN,OUT"),
    ] = None
    generate_rpm: Annotated[Positive | None, Option("Its requests a minute.", "operation")] = None
    generate_tpm: Annotated[Positive | None, Option("Its tokens a minute.", "operation")] = None
    generate_batch: Annotated[
        bool | None, Option("Whether it uses a batch API (default: as --batch).", "operation")
    ] = None
    generate_chat_template: Annotated[
        str | None, Option("Its named chat template, if it is local.")
    ] = None
    generate_trust_remote_code: Annotated[
        bool | None, Option("Let it run its own code (default: as the judge).", "operation")
    ] = None
    generate_num_gpus: Annotated[Count | None, Option("Its GPUs.", "operation")] = None
    generate_vllm_gpu_util: Annotated[
        Positive | None, Option("Its share of GPU memory in vLLM.", "operation")
    ] = None

    command_line = replace(
        Panel.command_line, sections={"the model that answers, with --generate": [f"{_PREFIX}*"]}
    )

    def needs(self) -> Needs:
        needs = super().needs()
        if self._answerer is None:
            return needs
        return replace(needs, responder=Responder(self._answerer, _PREFIX))

    def identity(self) -> dict[str, Any]:
        system = {"generate_system": digest(self._answerer_system)} if self._answerer else {}
        return super().identity() | system

    def _responses_or(self, saved: Dataset | None) -> Responses:
        """The answering model's responses, or else those that are `saved`."""
        return Responses(
            model=self._answerer,
            member=len(self.members),
            samples=self.generate_samples or 1,
            system=self._answerer_system,
            saved=saved,
            fixed_temperature=bool(self.generate_fixed_temperature),
            end=self.reasoning_marker,
        )

    @cached_property
    def _answerer(self) -> ChatBenchmark | None:
        return second_model(self, "generate", AnsweringPanel)

    @cached_property
    def _answerer_system(self) -> str | None:
        return text_or_file(self.generate_system) if self.generate_system else None
