"""The reward implicit in a policy trained by direct preference optimisation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import torch

from adapters.hf.batching import Batcher
from adapters.hf.packing import PROBE, PackedBackbone, are_close, packed_backbone
from adapters.hf.recipes import Recipe
from adapters.hf.weights import Weights, inference, padded, position_limit, serving
from adapters.local.rewards import LocalReward
from adapters.local.settings import Settings
from adapters.local.tokens import ChatTokenizer, Encoded, load_tokenizer
from engine.api.models import Conversations, Message
from engine.errors import InputError, ItemError
from engine.scheduling.gpus import Gpus

_MAX_LENGTH = 2048
_PROMPT_KEPT = 128
_REFERENCE_FREE: Mapping[str, Callable[[Any], Any]] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "norm": lambda log_probabilities: -log_probabilities.norm(),
}


def serve(settings: Settings, gpus: Gpus) -> AbstractAsyncContextManager[LocalReward]:
    return serving(settings, gpus, _build)


def _build(weights: Weights) -> tuple[LocalReward, Batcher[Encoded, float]]:
    settings = weights.settings
    writer = ChatTokenizer(settings)
    if settings.ref_model and not settings.tokenizer:
        _check_same_vocabulary(writer, settings.ref_model, settings)
    recipe = Recipe(loader="AutoModelForCausalLM", quantized=True)
    policy = weights.load(settings.model, settings.revision, recipe)
    reference = settings.ref_model and weights.load(settings.ref_model, None, recipe)
    wanted = settings.max_length or _MAX_LENGTH
    splitter = Splitter(writer, min(wanted, position_limit(policy) or wanted))

    models = [policy, reference] if reference else [policy]
    packed = [_packed(model, splitter, is_exact=weights.is_exact) for model in models]
    backbones = packed if all(packed) else [None] * len(models)

    def score(texts: Sequence[Encoded]) -> list[float]:
        ours, *theirs = (
            _log_probabilities(model, backbone, texts, splitter.eos)
            for model, backbone in zip(models, backbones, strict=True)
        )
        if not reference:
            return [float(_REFERENCE_FREE[settings.ref_free_type or "avg"](each)) for each in ours]
        return [float(a.sum() - b.sum()) for a, b in zip(ours, *theirs, strict=True)]

    setup = {
        "model_type": "DPO" if reference else "DPO Ref. Free",
        "padding": "right",
        "truncation": f"prompt first, to {splitter.max_length} tokens",
        **weights.setup,
    }
    batcher = weights.packing_batcher(score) if all(packed) else Batcher(score, weights.limits())
    return LocalReward(writer, splitter.encode, batcher.submit, setup, batcher.expecting), batcher


def _check_same_vocabulary(writer: ChatTokenizer, reference: str, settings: Settings) -> None:
    theirs = load_tokenizer(reference, None, trust_remote_code=settings.trust_remote_code)
    ours = writer.tokenizer.get_vocab()
    # Fine-tuning often adds a token or two, which is harmless.
    if any(ours.get(token, number) != number for token, number in theirs.get_vocab().items()):
        raise InputError(f"{settings.model} and {reference} do not share a tokenizer")


class Splitter:
    """Tokenizes conversations, and finds where each one's answer begins."""

    def __init__(self, writer: ChatTokenizer, max_length: int) -> None:
        self._writer = writer
        self.max_length = max_length
        self.eos: int = writer.tokenizer.eos_token_id
        bos = writer.tokenizer.bos_token_id
        self._bos: int = self.eos if bos is None else bos

    def encode(self, conversations: Conversations) -> list[Encoded]:
        """One long answer shortens the prompt for all, so that they stay comparable."""
        parts = [self._split(messages) for messages in conversations]
        longest = max(len(answer) for _, _, answer in parts)
        return [self._fitted(*each, longest) for each in parts]

    def _split(self, messages: Sequence[Message]) -> tuple[str, list[int], list[int]]:
        writer = self._writer
        text = writer.render(messages)
        # Some templates close a conversation with text that a longer one lacks.
        prompt = _shared_start(writer.render(messages[:-1]), text) if messages[:-1] else ""
        ids, alone = writer.bare_ids(text), writer.bare_ids(prompt)
        cut = len(alone) if ids[: len(alone)] == alone else len(alone) - 1
        if ids[:1] != [self._bos]:
            ids, cut = [self._bos, *ids], cut + 1
        if not text.rstrip().endswith(writer.tokenizer.eos_token):
            ids.append(self.eos)
        cut = max(cut, 1)  # nothing predicts the first token
        return text, ids[:cut], ids[cut:]

    def _fitted(self, text: str, prompt: list[int], answer: list[int], longest: int) -> Encoded:
        whole = len(prompt) + len(answer)
        kept = max(1, min(_PROMPT_KEPT, self.max_length // 2))
        if len(prompt) + longest > self.max_length:
            prompt = prompt[-kept:]
        if len(prompt) + longest > self.max_length:
            answer = answer[: self.max_length - kept]
        return Encoded(text, prompt + answer, len(prompt + answer) < whole, len(prompt))


def _shared_start(one: str, other: str) -> str:
    differences = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differences, len(other))]


def _packed(model: Any, splitter: Splitter, *, is_exact: bool) -> PackedBackbone | None:
    try:
        probes = splitter.encode(PROBE)
    except ItemError:  # its template wants other conversations, as with a system message
        return None

    def means(backbone: PackedBackbone | None) -> list[float]:
        found = _log_probabilities(model, backbone, probes, splitter.eos)
        return [float(each.mean()) for each in found]

    def check(backbone: PackedBackbone) -> bool:
        return are_close(means(None), means(backbone), 1e-4 if is_exact else 0.05)

    return packed_backbone(model, [each.ids for each in probes], is_exact=is_exact, check=check)


def _log_probabilities(
    model: Any, backbone: PackedBackbone | None, texts: Sequence[Encoded], pad: int
) -> list[Any]:
    """For each text, those of its answer's tokens, given all before them."""

    def head(numbers: Sequence[int], inputs: Mapping[str, Any]) -> list[Any]:
        return _of_answers(model, [texts[number] for number in numbers], inputs)

    ids = [text.ids for text in texts]
    with inference():
        if backbone:  # one at a time, so that logits are computed for the answers alone
            found = backbone.run(ids, head, pad, side=None)
        else:
            found = _of_answers(model, texts, padded(ids, pad, "right", model))
        return [each.cpu().double() for each in found]


def _of_answers(model: Any, texts: Sequence[Encoded], inputs: Mapping[str, Any]) -> list[Any]:
    width = inputs["input_ids"].shape[1]
    needed = width - min(text.answer_from for text in texts) + 1
    logits = model(**inputs, logits_to_keep=needed).logits
    skipped = width - logits.shape[1]
    precise = torch.promote_types(logits.dtype, torch.float32)
    found = []
    for row, ids, text in zip(logits, inputs["input_ids"], texts, strict=True):
        start, end = text.answer_from, len(text.ids)
        predictions = row[start - 1 - skipped : end - 1 - skipped].to(precise)
        losses = torch.nn.functional.cross_entropy(
            predictions, ids[start:end].to(row.device), reduction="none"
        )
        found.append(-losses)
    return found
