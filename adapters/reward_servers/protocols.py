"""Each server's request for a model's raw outputs, and where its reply has them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct, to_builtins

from adapters.local.settings import Settings
from engine.api.models import Message
from engine.errors import InputError

SERVERS_LIMIT = -1  # as vLLM spells it

_NUMBERED_LABEL = re.compile(r"LABEL_\d+")


class Text(Struct, frozen=True):
    """A conversation, and what the engine has made of it for a server that applies no template."""

    messages: Sequence[Message]
    written: str | None = None
    """Without the opening token, if the tokenizer adds that by itself."""
    ids: list[int] | None = None
    """The tokens, if the text had to be cut."""
    template: str | None = "the server's"
    cut_to: int | None = None
    """The tokens that the server is to cut it to, or `SERVERS_LIMIT`."""


class Protocol(Struct, frozen=True):
    name: str
    path: str
    request: Callable[[Text, Settings], dict[str, Any]]
    outputs: Callable[[Any], Sequence[float]]
    applies_template: bool = False
    takes_pairs: bool = False
    """It can score a question and an answer with no template."""
    can_cut: bool = True


def _vllm(text: Text, settings: Settings) -> dict[str, Any]:
    # `activation` is the name in releases before 0.11.1, which would else give probabilities.
    body: dict[str, Any] = {"model": settings.model, "use_activation": False, "activation": False}
    if text.cut_to:
        body["truncate_prompt_tokens"] = text.cut_to
        body["truncation_side"] = settings.truncation_side or "right"
    if text.written is not None:
        return {**body, "input": text.ids or text.written}
    return {**body, "messages": to_builtins(text.messages)}


def _at_last_token(outputs: list[Any]) -> Sequence[float]:
    return outputs[-1] if isinstance(outputs[-1], list) else outputs


def _sglang(text: Text, settings: Settings) -> dict[str, Any]:
    return {"input_ids": text.ids} if text.ids else {"text": text.written}


def _tei(text: Text, settings: Settings) -> dict[str, Any]:
    *prompt, answer = text.messages
    pair = ["\n\n".join(turn.content for turn in prompt), answer.content]
    return {
        "inputs": pair if text.written is None else text.written,
        "raw_scores": True,
        "truncate": bool(text.cut_to),
        "truncation_direction": (settings.truncation_side or "right").title(),
    }


def _by_label(predictions: list[dict[str, Any]]) -> Sequence[float]:
    """The server sorts them by score, so only their labels can say which output each is."""
    if len(predictions) > 1:
        if not all(_NUMBERED_LABEL.fullmatch(each["label"]) for each in predictions):
            names = ", ".join(sorted(each["label"] for each in predictions))
            raise InputError(f"the server does not say in which order its outputs are: {names}")
        predictions = sorted(predictions, key=lambda each: int(each["label"].partition("_")[2]))
    return [each["score"] for each in predictions]


def _probs(reply: Any) -> Sequence[float]:
    outputs: Sequence[float] = reply["data"][0]["probs"]
    return outputs


PROTOCOLS = (
    Protocol("vLLM", "/classify", _vllm, _probs, applies_template=True),
    # Not its /v1/classify, which gives only probabilities.
    Protocol("SGLang", "/classify", _sglang, lambda reply: reply["embedding"], can_cut=False),
    Protocol("vLLM", "/classify", _vllm, _probs),  # for a model that has no chat template
    Protocol("Text Embeddings Inference", "/predict", _tei, _by_label, takes_pairs=True),
    Protocol(
        "vLLM",
        "/pooling",
        _vllm,
        lambda reply: _at_last_token(reply["data"][0]["data"]),
        applies_template=True,
    ),
)
"""In the order in which they are tried."""
