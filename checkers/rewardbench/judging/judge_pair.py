"""One pair, judged from Python."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import msgspec

from checkers.judging.candidates import Candidates
from checkers.judging.panel import decide
from checkers.judging.preferences import candidates_of
from checkers.judging.prompts import Modifier
from checkers.rewardbench.judging.benchmarks import RewardBenchGen
from checkers.rewardbench.judging.outcomes import rank
from engine.api.models import ChatModel, Message
from engine.api.ports import Ports
from engine.api.records import Item, Outcome
from engine.core import Engine
from engine.datasets.rows import Data
from engine.errors import InputError, ItemError

Answer = str | Sequence[Mapping[str, str] | Message]

_AS_GIVEN = [0, 1]


class Judgement(NamedTuple):
    winner: str | None
    """`A`, `B`, or `None` if there is no verdict."""
    prompt: str
    """The user message that the first judge was sent."""
    reply: str | list[str]
    """A list if `model` was one."""


async def run_judge_pair(
    question: str,
    answer_a: Answer,
    answer_b: Answer,
    model: str | ChatModel | Sequence[str | ChatModel],
    multi_turn: bool | None = None,
    model_modifier: Modifier | None = None,
    *,
    engine: Engine | None = None,
    **options: Any,
) -> Judgement:
    """Ask which answer is the better, showing them in the order given.

    An answer is its text, or its whole conversation. Two turns are judged if it has them, unless
    `multi_turn` is false. `options` are those of `RewardBenchGen`. Pass an `engine` to share its
    connections and limits among calls. A call that fails for good raises `ItemError`.
    """
    if options.get("score_w_ratings") or options.get("orders", "one") != "one":
        raise InputError("`run_judge_pair` ranks in one order; for more, stream `RewardBenchGen`")
    row = {
        "a": _conversation(question, answer_a, "answer_a", multi_turn),
        "b": _conversation(question, answer_b, "answer_b", multi_turn),
    }
    benchmark = _OnePair(model=model, modifier=model_modifier, dataset=[row], **options)
    host = nullcontext(engine) if engine else Engine()
    async with host as opened, opened.stream(benchmark) as results:
        (result,) = [result async for result in results]
    if result.error:
        raise ItemError(result.error)
    votes = result.detail["votes"]
    replies = [vote["reply"] for vote in votes]
    is_alone = len(votes) == 1 and not isinstance(model, list | tuple)
    winner = decide(vote["verdict"] for vote in votes)
    return Judgement(winner, result.detail["prompt"], replies[0] if is_alone else replies)


def _conversation(
    question: str, answer: Answer, name: str, multi_turn: bool | None
) -> list[Message]:
    if isinstance(answer, str):
        return [Message("user", question), Message("assistant", answer)]
    try:
        messages = msgspec.convert(answer, list[Message], from_attributes=True)
    except msgspec.ValidationError as error:
        raise InputError(f"`{name}` is neither text nor a list of messages: {error}") from None
    ends = [place for place, turn in enumerate(messages, 1) if turn.role == "assistant"]
    if not ends or ends[0] == 1 or (multi_turn and len(ends) < 2):
        raise InputError(f"`{name}` lacks a question, or an assistant's answer to it")
    messages[ends[0] - 2] = Message("user", question)
    return messages[: ends[0] if multi_turn is False else ends[:2][-1]]


class _Pair(msgspec.Struct):
    a: list[Message]
    b: list[Message]


class _OnePair(RewardBenchGen, kw_only=True, frozen=True):
    async def items(self, data: Data) -> AsyncIterator[Item[Candidates]]:
        async for row in data.rows(self.dataset or (), _Pair):
            a, b = row.value.a, row.value.b
            if len(a) != len(b):
                raise InputError("`answer_a` and `answer_b` differ in their number of turns")
            candidates = candidates_of([a, b])
            self._try_prompts(item := Item[Candidates]("pair", candidates, origin="the pair"))
            yield item

    async def evaluate(self, item: Item[Candidates], ports: Ports) -> Outcome:
        outcome = await rank(
            self._judges_in_turn(ports), self._prompts, item.data, [_AS_GIVEN], ports
        )
        judge = self._judges[0]
        sent = judge.ranking_request(self._prompts.ranking(judge.modifier, item.data, _AS_GIVEN))
        return Outcome(detail={**outcome.detail, "prompt": sent.messages[-1].content})
