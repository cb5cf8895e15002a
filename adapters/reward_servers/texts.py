"""Applies the chat template, for servers that take only text."""

from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING

from adapters.local.settings import Settings
from adapters.local.templates import named_template
from adapters.reward_servers.protocols import Text
from engine.api.models import Message
from engine.errors import InputError

if TYPE_CHECKING:
    from adapters.local.tokens import Encoder


class TextWriter:
    """It writes what a local model would read. Its methods block, and threads cannot share it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def write(self, messages: Sequence[Message], *, needs_template: bool) -> Text:
        if not isinstance(encoder := self._encoder, str):
            return _with_tokenizer(encoder, messages)
        if name := self._settings.chat_template:
            return Text(messages, named_template(name).render(messages), template=name)
        if needs_template:
            raise InputError(
                f"this server applies no chat template, and the engine has none: {encoder}. "
                "Name the model's tokenizer with --tokenizer, or a template with --chat-template"
            )
        return Text(messages, template="none")

    @cached_property
    def _encoder(self) -> "Encoder | str":
        """Or why there is none. The model's name on a server may well be only an alias."""
        if find_spec("transformers") is None:
            return "transformers is not installed"
        from adapters.local.tokens import ChatTokenizer, Encoder

        settings = self._settings
        try:
            writer = ChatTokenizer(settings)
        except InputError as error:
            if settings.tokenizer:
                raise
            return str(error).rstrip(".")
        side = settings.truncation_side or writer.tokenizer.truncation_side
        return Encoder(writer=writer, max_length=settings.max_length, side=side)


def _with_tokenizer(encoder: "Encoder", messages: Sequence[Message]) -> Text:
    writer = encoder.writer
    encoded = encoder.encode(text := writer.render(messages))
    tokenizer = writer.tokenizer
    if encoded.truncated:
        opening, _, closing = writer.framed_ids(text)  # the server adds these to a text again
        kept = encoded.ids[len(opening) : len(encoded.ids) - len(closing)]
        text = tokenizer.decode(kept, clean_up_tokenization_spaces=False)
        return Text(messages, text, encoded.ids, writer.template_name)
    if tokenizer.bos_token and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
        text = text.removeprefix(tokenizer.bos_token)
    if writer.template and tokenizer.eos_token and tokenizer.encode(text) != encoded.ids:
        text += tokenizer.eos_token  # a named template leaves the closing token to the encoder
    return Text(messages, text, template=writer.template_name)
