"""From a conversation to the text and tokens that a model reads."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import anyio
from jinja2 import TemplateError
from msgspec import Struct, to_builtins
from transformers import AutoTokenizer
from transformers.utils import logging as transformers_logging

from adapters.local.settings import Settings, Side, loading
from adapters.local.templates import named_template
from engine.api.models import Message
from engine.errors import InputError, ItemError
from engine.threads import in_thread

T = TypeVar("T")

log = logging.getLogger("engine")

_ROLES = {"system": "system", "user": "user", "assistant": "assistant"}
_ROLES |= {"human": "user", "gpt": "assistant"}


class Encoded(Struct, frozen=True):
    text: str
    ids: list[int]
    truncated: bool = False
    answer_from: int = 0
    """Where the answer's tokens begin, for models that score those alone."""


def load_tokenizer(name: str, revision: str | None, *, trust_remote_code: bool) -> Any:
    # The library prints nothing. What these would warn of, such as a missing head, is refused.
    transformers_logging.disable_progress_bar()
    transformers_logging.set_verbosity_error()
    with loading(name):
        return AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )


def _with_usual_role(message: Message) -> Message:
    """The turn with its role spelt as templates expect, since many drop any other in silence."""
    return Message(_ROLES.get(message.role.strip().lower(), message.role), message.content)


class ChatTokenizer:
    """A model's tokenizer and chat template. Making one blocks, as do its plain methods."""

    def __init__(
        self, settings: Settings, fallback: str | None = None, *, needs_template: bool = True
    ) -> None:
        self.tokenizer = load_tokenizer(
            settings.tokenizer or settings.model,
            None if settings.tokenizer else settings.revision,
            trust_remote_code=settings.trust_remote_code,
        )
        name = self._template_name(settings, fallback) if needs_template else None
        self.template_name = (name or "tokenizer") if needs_template else None
        self.template = named_template(name) if name else None
        self._one_at_a_time = anyio.CapacityLimiter(1)

    async def off_loop(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call something that uses the tokenizer, which threads cannot share."""
        return await in_thread(function, *arguments, limiter=self._one_at_a_time)

    def render(
        self, messages: Sequence[Message], *, invite_reply: bool = False, **variables: Any
    ) -> str:
        messages = list(map(_with_usual_role, messages))
        if self.template:
            return self.template.render(messages, invite_reply=invite_reply)
        try:
            text: str = self.tokenizer.apply_chat_template(
                to_builtins(messages),
                tokenize=False,
                add_generation_prompt=invite_reply,
                **variables,
            )
        except TemplateError as error:
            raise ItemError(f"the model's chat template refuses the messages: {error}") from error
        return text

    def bare_ids(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return ids

    def framed_ids(self, text: str) -> tuple[list[int], list[int], list[int]]:
        """The tokenizer's opening tokens, the text's own, and its closing ones. BOS comes once."""
        encoded = self.tokenizer(text, return_special_tokens_mask=True)
        ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
        own = [place for place, is_added in enumerate(added) if not is_added]
        start, end = (own[0], own[-1] + 1) if own else (len(ids), len(ids))
        opening, body, closing = ids[:start], ids[start:end], ids[end:]
        if opening[-1:] == body[:1] == [self.tokenizer.bos_token_id]:
            del body[0]
        return opening, body, closing

    def _template_name(self, settings: Settings, fallback: str | None) -> str | None:
        asked = settings.chat_template
        if self.tokenizer.chat_template and not (asked and settings.force_chat_template):
            if asked:
                log.info(
                    "%s has its own chat template, so `%s` is not used; "
                    "add --force-chat-template to use it",
                    settings.model,
                    asked,
                )
            return None
        if name := asked or fallback or settings.fallback_template:
            return name
        raise InputError(f"{settings.model} has no chat template: name one with --chat-template")


class Encoder(Struct, frozen=True, kw_only=True):
    """Tokenizes texts for a classifier. Truncation spares the tokens that were added around one."""

    writer: ChatTokenizer
    max_length: int | None
    side: Side
    add_special_tokens: bool = True
    last_token: int | None = None

    def encode(self, text: str) -> Encoded:
        opening, body, closing = self._parts(text)
        room = len(body) if self.max_length is None else self.max_length - len(opening + closing)
        if truncated := len(body) > room:
            room = max(room, 1)
            body = body[-room:] if self.side == "left" else body[:room]
        if not (ids := opening + body + closing):
            raise ItemError("the text has no tokens")
        return Encoded(text, ids, truncated)

    def _parts(self, text: str) -> tuple[list[int], list[int], list[int]]:
        if self.add_special_tokens:
            opening, body, closing = self.writer.framed_ids(text)
        else:
            opening, body, closing = [], self.writer.bare_ids(text), []
        eos = self.writer.tokenizer.eos_token_id
        if self.writer.template and self.add_special_tokens and not closing and eos is not None:
            closing = [eos]
        if self.last_token is not None and (body + closing)[-1:] != [self.last_token]:
            closing = [*closing, self.last_token]
        return opening, body, closing

    @property
    def truncation(self) -> str:
        return "none" if self.max_length is None else f"{self.side}, to {self.max_length} tokens"
