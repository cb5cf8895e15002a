"""The `math` benchmark."""

import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import cache, cached_property
from importlib import import_module
from typing import Annotated, Any, cast

from msgspec.structs import replace

from checkers.grading import summary
from checkers.grading.benchmark import NO_ANSWER
from checkers.grading.continuations import before_next_question
from checkers.grading.rows import (
    SUBSET_COLUMNS,
    Case,
    Fields,
    Problem,
    Ungradable,
    tests_in_ground_truth,
    with_prompt_from,
)
from checkers.maths import golds, plain
from checkers.maths.answers import answer_in, excess_of, marked_answer
from checkers.maths.judge import JudgedGrader
from checkers.responses.prompts import name_in, question_of
from engine.api.benchmark import STOPPING_OPTIONS, Needs
from engine.api.models import Completion, Message
from engine.api.options import Option, Positive
from engine.api.ports import Ports
from engine.api.records import Item, Outcome, Result, Scores
from engine.datasets.rows import Data, Row
from engine.errors import ItemError, OverLimit
from engine.scheduling.processes import Packed, open_process_pool
from engine.scheduling.worker import NoProcess
from engine.threads import in_thread

log = logging.getLogger("engine")

_PROMPTS = ("problem", "Problem", "Question")
_IDS = ("unique_id", "ID")
_LETTER = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]")  # but not those of a command, such as \frac
_BAD_GOLD = "the gold cannot be parsed"
_GOLDS_NAMED = 3


class Math(JudgedGrader, kw_only=True, frozen=True):
    """Maths problems, whose final answers are checked by rule: GSM8K, MATH, AIME or your own.

    Examples:
      engine run math --model openai/gpt-6-luna --dataset openai/gsm8k --dataset-config main
      engine run math --dataset problems.jsonl --responses samples.jsonl --pass-k 4
    """

    time_limit: Annotated[
        Positive, Option("Seconds to compare one answer with its gold.", "scoring")
    ] = 5.0

    has_majority = True
    gold_type = str
    gold_columns = golds.COLUMNS
    other_columns = (*_PROMPTS, *_IDS)
    subset_columns = (*SUBSET_COLUMNS, "type", "data_source")

    def needs(self) -> Needs:
        return replace(super().needs(), compute=True)

    def read(self, row: Row[Any], fields: Fields) -> Problem[str]:
        gold = golds.gold_in(row, fields)
        name = name_in(row, fields) or row.written(next(filter(None, map(fields.get, _IDS)), None))
        return Problem(question_of(row, with_prompt_from(fields, _PROMPTS))[0], gold, name)

    def applies_to(self, fields: Fields) -> bool:
        return golds.has_gold(fields) and not tests_in_ground_truth(fields)

    def instruct(self, question: str, gold: str) -> str:
        return f"{question}\n\nWork it out, and end with your final answer in \\boxed{{}}."

    def items(self, data: Data) -> AsyncIterator[Item[Case[Any]]]:
        """Where nothing is paid or decided by an item, its gold is parsed only as it is graded."""
        has_rule = any(getattr(self, name) is not None for name in STOPPING_OPTIONS)
        items = super().items(data)
        is_at_stake = (self.members or has_rule) and self.judge is None
        return self._with_sound_golds(items, data) if is_at_stake else items

    def own_part(self, reply: Completion, gold: str) -> Completion:
        return before_next_question(reply, lambda before, _: bool(marked_answer(before)))

    async def grade(
        self, reply: Completion, gold: str, prompt: Sequence[Message], ports: Ports
    ) -> Outcome:
        answer = answer_in(reply.answer, in_words=bool(_LETTER.search(gold)))
        if answer is None or excess_of(answer):
            detail = await self.grade_unanswered(reply, gold, prompt, ports)
            reason = {"reason": f"the answer {excess_of(answer)}"} if answer else {}
            return replace(NO_ANSWER, detail=detail | reason)
        outcome = await self._by_rule(gold, answer, ports)
        if self.judge is not None and not outcome.score:
            outcome = await self._by_judge(outcome, prompt, ports)
        return outcome

    async def grade_unanswered(
        self, reply: Completion, gold: str, prompt: Sequence[Message], ports: Ports
    ) -> dict[str, Any]:
        """It must not count as wrong where every answer would be left out."""
        if self.judge is None and not await self._can_parse(gold, ports):
            raise Ungradable(_BAD_GOLD)
        return {"gold": gold}

    def summarize(self, results: Iterable[Result]) -> Scores:
        scores = super().summarize(results)
        if self.judge is None:
            return scores
        by_rule = summary.summarize(results, self._score_by_rule, "accuracy_by_rule").metrics
        notes = list(scores.notes)
        if unruled := sum(each.detail.get("by_rule", 0) is None for each in results):
            notes.append(f"Answers that accuracy_by_rule leaves out, as {_BAD_GOLD}: {unruled:,}.")
        metrics = scores.metrics | by_rule if scores.metrics else {}
        return replace(scores, metrics=metrics, notes=notes)

    async def _by_rule(self, gold: str, answer: str, ports: Ports) -> Outcome:
        detail = {"answer": answer, "gold": gold}
        try:
            found = plain.compare(gold, answer) or await self._compare(gold, answer, ports)
        except OverLimit as limit:
            await self._can_parse(gold, ports)  # the answer is to blame, unless this overruns too
            return Outcome(score=0.0, detail=detail | {"reason": f"in checking it, {limit}"})
        if found.is_equal is None:
            return Outcome(score=None, detail=detail | {"reason": _BAD_GOLD})
        return Outcome(score=found.is_equal, detail=detail | {"value": found.value})

    async def _can_parse(self, gold: str, ports: Ports) -> bool:
        return plain.is_plain(gold) or (await self._compare(gold, gold, ports)).is_equal is not None

    async def _compare(self, gold: str, answer: str, ports: Ports) -> plain.Comparison:
        if excess_of(gold):
            return plain.Comparison(None, answer)
        compare: Callable[..., plain.Comparison] = (await self._symbolic()).compare
        return await ports.compute(compare, gold, answer, timeout=self.time_limit)

    async def _by_judge(self, ruled: Outcome, prompt: Sequence[Message], ports: Ports) -> Outcome:
        votes = await self._hear(prompt, ruled.detail["gold"], ruled.detail["answer"], ports)
        detail = ruled.detail | {"by_rule": ruled.score, "votes": votes}
        if (verdict := votes[-1]["verdict"]) is None:
            return Outcome(status="error", error="the judge gave no verdict", detail=detail)
        reason = f"the judge {'accepts' if verdict == 'yes' else 'rejects'} it"
        return Outcome(score=verdict == "yes", detail=detail | {"reason": reason})

    def _score_by_rule(self, result: Result) -> float | None:
        score: float | None = result.detail.get("by_rule", self.score_of(result))
        return score

    async def _with_sound_golds(
        self, items: AsyncIterator[Item[Case[Any]]], data: Data
    ) -> AsyncIterator[Item[Case[Any]]]:
        async def can_parse(gold: str | None) -> bool:
            if gold is None or plain.is_plain(gold):
                return True
            parse = packed((await self._symbolic()).is_parsed)
            try:
                return not excess_of(gold) and await pool.call_within(parse, (gold,), limit)
            except ItemError:
                return False
            except NoProcess:  # grading will find out
                return True

        packed, limit, is_sound = cache(Packed), self.time_limit, True
        async with open_process_pool() as pool, aclosing(cast("AsyncGenerator[Any]", items)):
            async for item in items:
                if item.attempt == 1 and not (is_sound := await can_parse(item.data.gold)):
                    data.skip(_BAD_GOLD)
                    if data.skipped[_BAD_GOLD] <= _GOLDS_NAMED:
                        named = item.origin, _BAD_GOLD, item.data.gold
                        log.warning("%s: %s, so the row is left out: %.200r", *named)
                if is_sound:
                    yield item

    async def _symbolic(self) -> Any:
        """SymPy is slow to import, and plain numbers do not need it."""
        return (
            self._imported if "_imported" in vars(self) else await in_thread(lambda: self._imported)
        )

    @cached_property
    def _imported(self) -> Any:
        return import_module("checkers.maths.symbolic")
