"""OpenRLHF's remote reward protocol, as of its release 0.11."""

import re
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import msgspec
from msgspec import Struct

from engine.api import reasoning
from engine.errors import InputError

# The turns of ChatML (Qwen, SmolLM), Llama 3 and Gemma.
_TURN = re.compile(
    r"<\|im_start\|>(\w+)\n|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n\n|<start_of_turn>(\w+)\n"
)
_END_TOKENS = ("</s>", "<eos>", "<end_of_turn>", "<pad>", "<｜end▁of▁sentence｜>")
_END_TOKEN = re.compile(r"<\|(?:im_end|eot_id|eom_id|end|return|end_?of_?text)\|>$")
_START_TOKENS = re.compile(  # and the padding before them
    r"(?:</?s>|<[be]os>|<pad>|<unk>|\[PAD\]|<｜(?:begin|end)▁of▁sentence｜>"
    r"|<\|(?:(?:begin|end)_?of_?text|eot_id|im_end|[a-z_]*pad[a-z_]*)\|>)*"
)
_LEAST_KEPT = 16


class Request(Struct):
    query: list[str]
    """Each prompt and its response together, as the policy's tokenizer decodes them."""
    prompts: list[str]
    labels: list[Any] | None = None

    def rows(self) -> list[dict[str, Any]]:
        labels = self.labels or [None] * len(self.query)
        if not len(self.query) == len(self.prompts) == len(labels):
            raise InputError("`query`, `prompts` and `labels` must be lists of one length")
        samples = zip(self.query, self.prompts, labels, strict=True)
        return [_row(number, *sample) for number, sample in enumerate(samples, 1)]


def reply(rewards: list[float | None], on_failure: float | None) -> dict[str, Any]:
    """OpenRLHF puts each value into `torch.tensor([value])`, so one sample's is a bare number."""
    values = [on_failure if reward is None else reward for reward in rewards]
    unscored = [float(reward is None) for reward in rewards]
    value, share = (values[0], unscored[0]) if len(values) == 1 else (values, unscored)
    return {"rewards": value, "scores": value, "extra_logs": {"unscored": share}}


def _row(number: int, query: str, prompt: str, label: Any) -> dict[str, Any]:
    prompt = _without_start(prompt)
    if (response := _after(prompt, _without_start(query))) is None:
        raise InputError(f"row {number}: `query` does not hold the end of its entry in `prompts`")
    begun = reasoning.open_marker(prompt)  # by the chat template, for the policy to go on from
    asked = prompt.rstrip().removesuffix(begun) if begun else prompt
    return {
        **_columns(label),
        "prompt": _messages(asked),
        "response": begun + _without_end(response),
    }


def _after(prompt: str, query: str) -> str | None:
    """The response. `query` went through a tokenizer, and may have lost the start of its prompt."""
    if query.startswith(prompt):
        return query[len(prompt) :]
    query = normalize("NFC", query).lstrip("\ufffd").lstrip()  # half a character, or a moved space
    prompt = normalize("NFC", prompt).strip()
    # The longest end of the prompt with which the query begins.
    start, opening = -1, query[:_LEAST_KEPT]
    if query.startswith(prompt):
        return query[len(prompt) :]
    while (start := prompt.find(opening, start + 1)) >= 0:
        if query.startswith(prompt[start:]):
            return query[len(prompt) - start :].removeprefix("\n")
    return None


def _columns(label: Any) -> dict[str, Any]:
    """The label is all that OpenRLHF passes on, so one that is an object holds the columns."""
    fields = label
    if isinstance(label, str) and label.startswith("{"):
        with suppress(msgspec.DecodeError, RecursionError):
            fields = msgspec.json.decode(label)
    return {"label": label, **(fields if isinstance(fields, dict) else {})}


def _messages(prompt: str) -> str | list[dict[str, str]]:
    """The turns of a prompt in a known chat template. Any other stays as it is."""
    before, *parts = _TURN.split(prompt)
    if before.strip() or not parts:
        return prompt
    turns = [
        {"role": "assistant" if role == "model" else role, "content": _without_end(parts[n + 3])}
        for n in range(0, len(parts), 4)
        for role in filter(None, parts[n : n + 3])
    ]
    # The last turn only invites the response.
    return turns[:-1] if len(turns) > 1 and turns[-1]["role"] == "assistant" else turns


def _without_start(text: str) -> str:
    found = _START_TOKENS.match(text)
    return text[found.end() :] if found else text


def _without_end(text: str) -> str:
    """The text less its closing special tokens, and the line breaks between them."""
    end = len(text)
    while True:
        tail = text[max(0, end - 40) : end]
        trimmed = tail.rstrip("\n")
        found = _END_TOKEN.search(trimmed)
        token = found[0] if found else next(filter(trimmed.endswith, _END_TOKENS), "")
        if not token:
            return text[:end]
        end -= len(tail) - len(trimmed) + len(token)
