"""Where the response to be judged comes from, when the row does not hold it."""

from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Annotated, Any, ClassVar

from msgspec.structs import replace

from checkers.judging.answering import answer_request, wording_of
from checkers.judging.panel import Panel
from checkers.judging.responses import AnswerFinder, Response, ResponseIndex, read_responses
from checkers.judging.template import text_or_file
from engine.api import options
from engine.api.benchmark import Needs
from engine.api.chat_benchmark import ChatBenchmark
from engine.api.models import ChatModel, Completion, Message
from engine.api.options import Count, NotNegative, Option, Positive
from engine.api.ports import Ports
from engine.datasets.rows import Data, Dataset, Row
from engine.digests import digest
from engine.errors import InputError

_PREFIX = "generate_"
_SHARED = ("seed", "timeout", "max_retries", "wait_for_server", "batch", "trust_remote_code")
"""The run's options that hold for the answering model too."""


class RespondingPanel(Panel, kw_only=True, frozen=True):
    """A panel that may grade saved responses, or those of a model that it asks first."""

    responses: Annotated[
        Dataset | None,
        Option(
            "Saved responses, or a run's folder, to join to the rows.", "input", written=str | None
        ),
    ] = None
    generate: Annotated[
        str | ChatModel | None,
        Option("A model that first writes each row's `response`.", written=str | None),
    ] = None
    generate_base_url: Annotated[str | None, Option("That model's server.", "input")] = None
    generate_system: Annotated[
        str | PathLike[str] | None,
        Option("Its system message, or that message's file.", "input", written=str | None),
    ] = None
    generate_max_tokens: Annotated[Count | None, Option("Its token limit.")] = None
    generate_temperature: Annotated[NotNegative | None, Option("Its temperature.")] = None
    generate_top_p: Annotated[Positive | None, Option("Its share for nucleus sampling.")] = None
    generate_reasoning_effort: Annotated[str | None, Option("Its reasoning effort.")] = None
    generate_extra_body: Annotated[
        str | Mapping[str, Any] | None,
        Option("More fields for its requests, as JSON.", written=str | dict[str, Any] | None),
    ] = None
    generate_reasoning_end: Annotated[str | None, Option("The text that ends its reasoning.")] = (
        None
    )
    generate_samples: Annotated[
        Count | None, Option("Its answers to each prompt (default: 1).", "operation")
    ] = None
    generate_price: Annotated[
        str | tuple[float, ...] | None, Option("The answering model's IN,OUT.", "operation")
    ] = None
    generate_rpm: Annotated[Positive | None, Option("Its requests a minute.", "operation")] = None
    generate_tpm: Annotated[Positive | None, Option("Its tokens a minute.", "operation")] = None
    generate_batch: Annotated[
        bool | None, Option("Whether it uses a batch API (default: as --batch).", "operation")
    ] = None

    _later_options: ClassVar[Iterable[str]] = (
        *("responses", "generate", "generate_base_url", "generate_system", "generate_max_tokens"),
        *("generate_temperature", "generate_top_p", "generate_reasoning_effort"),
        *("generate_extra_body", "generate_reasoning_end", "generate_batch"),
        *("generate_samples", "generate_price", "generate_rpm", "generate_tpm"),
    )
    _help_sections: ClassVar[Mapping[str, Collection[str]]] = {
        "the model that answers, with --generate": [
            name for name in _later_options if name.startswith("generate_")
        ]
    }

    def needs(self) -> Needs:
        needs = super().needs()
        if self._answerer is None:
            for name in self._answerer_options:
                raise InputError(f"`{_PREFIX}{name}` is for the model in `generate`; name one")
            return needs
        if self._saved is not None:
            raise InputError("give `generate` or `responses`, and not both")
        return replace(needs, chat=[*needs.chat, self._answerer])

    def identity(self) -> dict[str, Any]:
        system = {"generate_system": digest(self._answerer_system)} if self._answerer else {}
        return super().identity() | system

    async def _answer(self, prompt: Sequence[Message], ports: Ports) -> Completion:
        assert self._answerer
        request = answer_request(self._answerer, self._answerer_system, prompt)
        return await ports.complete(request, len(self.members))

    @cached_property
    def _find_answer(self) -> AnswerFinder:
        return AnswerFinder(self._reasoning_end)

    @cached_property
    def _saved(self) -> Dataset | None:
        saved: Dataset | None = options.inherited(self, RespondingPanel, "responses")
        return saved

    @cached_property
    def _answerer(self) -> ChatBenchmark | None:
        """The answering model, as a benchmark of its own, so that no setting crosses over."""
        if (model := options.inherited(self, RespondingPanel, "generate")) is None:
            return None
        shared = {name: options.inherited(self, ChatBenchmark, name) for name in _SHARED}
        given = shared | self._answerer_options
        known = options.fields(ChatBenchmark)
        return ChatBenchmark(model=model, **{k: v for k, v in given.items() if k in known})

    @cached_property
    def _answerer_options(self) -> dict[str, Any]:
        names = [name for name in options.fields(RespondingPanel) if name.startswith(_PREFIX)]
        given = {name: options.inherited(self, RespondingPanel, name) for name in names}
        return {k.removeprefix(_PREFIX): v for k, v in given.items() if v is not None}

    @cached_property
    def _answerer_system(self) -> str | None:
        written = self._answerer_options.get("system")
        return text_or_file(written) if written else None


class SavedResponses:
    """Finds a row's responses by its whole conversation, or by id in a file without prompts."""

    def __init__(self, find_answer: AnswerFinder) -> None:
        self._find_answer = find_answer
        self._index = ResponseIndex()

    async def read(self, data: Data, responses: Dataset) -> None:
        await self._index.fill(_by_conversation(read_responses(data, responses, prefer_list=True)))

    def find(self, name: str, prompt: Sequence[Message], origin: str) -> Mapping[int, str]:
        """Each response by its sample's number, with any reasoning set aside."""
        wording = wording_of(prompt)
        saved = self._index.find(name, wording, origin)
        texts = saved.texts if saved and saved.answers(wording) else []
        return {n: self._find_answer(t, wording) for n, t in enumerate(texts, 1) if t is not None}

    def close(self) -> None:
        self._index.close()


async def _by_conversation(rows: AsyncIterator[Row[Response]]) -> AsyncIterator[Row[Response]]:
    async for row in rows:
        found = row.value
        found.key = found.key or found.id
        found.prompt = found.prompt and [Message("user", wording_of(found.prompt))]
        yield row
