"""Finds the answer in each of a model's replies, and watches for signs that scores will mislead."""

import logging
import math
import re
from collections import Counter

from msgspec.structs import replace

from engine.api import reasoning
from engine.api.models import ChatRequest, Completion, split_reply, with_answer
from engine.api.records import ItemHeader
from engine.calls.control import RunControl
from engine.calls.members import Member
from engine.errors import RequestRefused, RunStopped
from engine.running.windows import Window
from engine.storage.calls import Call
from engine.storage.folder import Store
from engine.storage.manifest import Observed

log = logging.getLogger("engine")

_FEWEST_TO_JUDGE_BY = 20
_EARLY = 200
_THEN_ONE_IN = 50
_POLL = 0.02
_MOST_NAMES = 8
_VERSION = re.compile(r"[-@](20\d\d-?\d\d-?\d\d|\d{3,4}|latest)$|\.gguf$|:.*")


class RepliesUnusable(RunStopped):
    """Most replies have no whole answer, and repeating the command would change nothing."""


class ReplyReader:
    """Reads one model's replies in one run. What it finds out is kept in the manifest.

    Without `control` the replies are replays, and nothing waits or stops. With `stops`, the run
    is stopped, and not only warned, when most early replies are of no use.
    """

    def __init__(
        self,
        member: Member,
        store: Store,
        control: RunControl | None = None,
        *,
        stops: bool = False,
    ) -> None:
        self._longest = self._awaited = 0
        self._member = member
        self._store = store
        self._control = control
        self._stops = stops
        self._observed = store.manifest.observed.setdefault(member.name, Observed())
        self._end = member.options.reasoning_marker
        self._seen = self._new = self._ended = self._only_closed = self._in_doubt = 0
        self._lost = Counter[str]()
        self._taken_as_answers: list[ItemHeader] = []
        """The items whose replies were cut off, and may have been only reasoning."""
        self._signs = 0
        self._window = Window(self._observed.windows)

    def __enter__(self) -> None:
        """Surrounds each call to the model."""
        self._awaited += 1

    def __exit__(self, *_: object) -> None:
        self._awaited -= 1

    async def read(
        self, request: ChatRequest, reply: Completion, item: ItemHeader, *, is_new: bool
    ) -> Completion:
        """The reply, with an `answer` and a `finish` that allow for the prompt and the model."""
        self._seen += 1
        if cut := self._window.was_cut(request, reply.usage.input_tokens, item):
            raise self._refusal_of(cut, reply.usage.input_tokens)
        if reply.blocked:
            self._note("blocked", f"had requests refused by a filter: {reply.blocked}")
        if reply.dropped:
            self._note_dropped(reply.dropped)
        self._longest = max(self._longest, reply.usage.output_tokens)
        found = plain = split_reply(reply)
        if self._end or plain.answer != reply.text:
            found = split_reply(reply, self._end, _prompt(request))
        answer = found.answer
        if reply.finish == "stop" and found.opened and not found.closed:
            reply = replace(reply, finish="length")
        self._learn_where_reasoning_starts(reply, found)
        if not self._is_meant_to_be_cut(request):
            if is_new and self._control and self._new < _EARLY:  # a dry run's are all empty
                self._count_losses(request, reply, answer)
            is_unmarked = not (found.closed or reply.reasoning)
            if (
                reply.finish == "length"
                and answer
                and is_unmarked
                and await self._thinks_first(item)
            ):
                answer = ""
        self._look_for_trouble(request, reply, answer)
        return reply if answer == plain.answer else with_answer(reply, answer)

    def is_whole(self, request: ChatRequest, call: Call) -> bool:
        """Whether a saved reply stands. A server's window or a token limit may be larger now."""
        if call.reply and call.reply.usage.input_tokens in self._window.known:
            return False
        if not call.reply or (call.max_tokens or 0) >= (request.max_tokens or 0):
            return True
        found = split_reply(call.reply, self._end, _prompt(request))
        is_at_cap = with_true_finish(call.reply, call.max_tokens) is not call.reply
        return not (is_at_cap or (found.opened and not found.closed))

    def _note_dropped(self, parameters: tuple[str, ...]) -> None:
        known = self._store.manifest.dropped.setdefault(self._member.name, [])
        if not set(parameters).issubset(known):
            known[:] = sorted({*known, *parameters})
            self._store.save_manifest()

    def _is_meant_to_be_cut(self, request: ChatRequest) -> bool:
        """As when a benchmark asks for one token, to read its probabilities."""
        if request.max_tokens is None or "max_tokens" in request.optional:
            return False
        return request.max_tokens == 1 or request.max_tokens != self._member.options.max_tokens

    def _learn_where_reasoning_starts(self, reply: Completion, found: reasoning.Split) -> None:
        if not (found.closed or reply.finish == "stop"):
            return
        self._ended += 1
        self._only_closed += found.closed and not found.opened
        if 2 * self._only_closed > self._ended and not self._observed.starts_in_reasoning:
            self._observed.starts_in_reasoning = True
            self._retract(self._taken_as_answers, _LEARNT_LATE)
            self._store.save_manifest()

    def _retract(self, items: list[ItemHeader], finding: str) -> None:
        """At once, since a resumed run would not read these replies again."""
        if self._control and items:
            self._store.results.retract(items, error := f"{self._member.name} {finding}")
            for tell in self._control.on_retraction:
                tell(items, error)

    async def _thinks_first(self, item: ItemHeader) -> bool:
        """Whether replies begin inside reasoning, with no marker, as some chat templates have it.

        Only a reply that gets to the closing marker shows this, so the first ones wait for one.
        """
        self._in_doubt += 1
        while self._control and not (self._end or self._has_evidence() or self._control.cause):
            await self._control.tasks.back_off(_POLL)  # which lets another item start
            if not self._awaited:
                break
        thinks_first = bool(self._end) or self._observed.starts_in_reasoning
        if not thinks_first:
            self._taken_as_answers.append(item)
        return thinks_first

    def _has_evidence(self) -> bool:
        has_given_up = self._in_doubt >= _FEWEST_TO_JUDGE_BY
        return bool(self._ended) or self._observed.starts_in_reasoning or has_given_up

    def _look_for_trouble(self, request: ChatRequest, reply: Completion, answer: str) -> None:
        if reply.model and reply.model not in self._observed.answered_by:
            self._note_model(reply.model)
        if not answer and reply.finish == "stop" and (reply.reasoning or reply.text):
            self._note("only reasoning", _ONLY_REASONING)
        elif answer and (self._seen <= _EARLY or not self._seen % _THEN_ONE_IN):
            self._check_for_reasoning(request, answer)

    def _note_model(self, name: str) -> None:
        names = self._observed.answered_by
        if len(names) >= _MOST_NAMES:
            return
        names.append(name)
        asked = self._member.name.partition("/")[2] or self._member.name
        if len(names) > 1:
            self._observed.notes.pop("model", None)
            self._note("model", f"was answered by several models: {', '.join(names)}.")
        elif _family(name) != _family(asked):
            self._note("model", f"was answered by another model, which the server calls {name}.")
        else:
            self._store.save_manifest()

    def _refusal_of(self, cut: list[ItemHeader], tokens: int) -> RequestRefused:
        self._retract(cut[:-1], finding := _CUT_PROMPT.format(tokens=tokens))
        self._store.save_manifest()
        return RequestRefused(f"{self._member.name} {finding}")

    def _check_for_reasoning(self, request: ChatRequest, answer: str) -> None:
        if "reasoning" in self._observed.notes or not reasoning.sign_of_reasoning(answer):
            return
        if sign := reasoning.sign_of_reasoning(answer, _prompt(request)):
            self._signs += 1
            # A single answer in a long run may just happen to begin that way.
            if self._signs * 10 >= min(self._seen, _EARLY):
                self._note("reasoning", f"gave replies that {reasoning.advice_for(sign)}")

    def _count_losses(self, request: ChatRequest, reply: Completion, answer: str) -> None:
        self._new += 1
        if reply.finish == "length":
            is_at_cap = not 0 < reply.usage.output_tokens < 0.9 * (request.max_tokens or math.inf)
            self._lost["cap" if is_at_cap else "short of cap"] += 1
        elif reply.finish == "stop" and not answer.strip():
            self._lost["empty"] += 1
        else:
            return
        # More than half, by more than chance would often give.
        is_most = 2 * self._lost.total() > self._new + math.sqrt(self._new)
        if is_most and self._new >= _FEWEST_TO_JUDGE_BY:
            self._report_losses(request.max_tokens or self._longest)
            self._new = _EARLY

    def _report_losses(self, cap: int) -> None:
        kind = self._lost.most_common(1)[0][0]
        what = "empty" if kind == "empty" else "cut off"
        what = "cut off or empty" if 0 < self._lost["empty"] < self._lost.total() else what
        flag = f"--{self._member.prefix}max_tokens".replace("_", "-")
        advice = _ADVICE[kind].format(cap=cap, more=4 * cap, flag=flag)
        finding = f"had {self._lost.total()} of its first {self._new} replies {what}. {advice}"
        if self._control and self._stops and self._has_calls_to_save(self._control):
            advice = "To go on regardless, add --allow-truncated."
            cause = RepliesUnusable(f"{self._member.name} {finding} {advice}")
            self._control.stop(cause, grace=self._member.options.timeout)
        else:
            self._note("losses", finding)

    def _has_calls_to_save(self, control: RunControl) -> bool:
        if self._member.options.batch:
            return self._member.name in control.sampled
        progress = control.progress
        left = (progress.planned or math.inf) - max(progress.done, self._new)
        return left > progress.in_flight

    def _note(self, topic: str, finding: str) -> None:
        if topic not in self._observed.notes:
            note = self._observed.notes[topic] = f"{self._member.name} {finding}"
            self._store.save_manifest()
            log.warning("%s", note)


_ONLY_REASONING = (
    "ended replies normally with reasoning and no content, so they had no answer to score. "
    "The server's reasoning parser probably does not suit the model."
)
_LEARNT_LATE = "turned out to begin its replies inside reasoning; repeating the command is free"
_CUT_PROMPT = (
    "saw only {tokens:,} tokens, as its server cut the prompt to fit; "
    "raise the server's context length, and repeat the command"
)
_ADVICE = {
    "cap": "The limit is {cap:,} tokens, thinking included. With {flag} {more}, "
    "only the replies that were cut off are asked for again.",
    "short of cap": "They ended short of the limit of {cap:,} tokens, so check the server's "
    "context length. With {flag} {more}, only they are asked for again.",
    "empty": "Check the server's chat template and reasoning parser, or turn thinking off with "
    "--extra-body; if the model thinks at length, raise {flag}.",
}


def with_true_finish(reply: Completion, cap: int | None) -> Completion:
    """Some servers say that a reply ended normally when its thinking has used up the cap."""
    is_at_cap = reply.usage.output_tokens >= (cap or math.inf)
    if is_at_cap and reply.finish == "stop" and not reply.answer:
        return replace(reply, finish="length")
    return reply


def _prompt(request: ChatRequest) -> str:
    return "\n".join(message.content for message in request.messages)


def _family(model: str) -> str:
    """A model's name without its owner, date and punctuation, which servers add and leave out."""
    return re.sub(r"[\W_]", "", _VERSION.sub("", model.lower().rstrip("/").rpartition("/")[2]))
