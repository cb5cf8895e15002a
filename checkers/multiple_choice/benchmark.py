"""The `multiple-choice` benchmark."""

from collections.abc import Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from msgspec import convert
from msgspec.structs import replace

from checkers.conversations.messages import as_text, is_given
from checkers.grading.benchmark import NO_ANSWER, Grader
from checkers.grading.continuations import before_next_question
from checkers.grading.rows import SUBSET_COLUMNS, Fields, Problem, with_prompt_from
from checkers.multiple_choice import options, reading
from checkers.multiple_choice.options import Key
from checkers.responses.prompts import name_in, question_of
from engine.api.models import Completion, Message
from engine.api.ports import Ports
from engine.api.records import Outcome
from engine.datasets.rows import Row
from engine.datasets.sources import is_run_folder

_QUESTION, _ID = "Question", "Record ID"
_INSTRUCTION = (
    "Choose the one best option. You may reason first. "
    "End with the line `Answer: X`, where X is that option's letter."
)


class MultipleChoice(Grader[Key], kw_only=True, frozen=True):
    """Questions with lettered options: MMLU, MMLU-Pro, ARC, GPQA or your own.

    Examples:
      engine run multiple-choice --model openai/gpt-6-luna --dataset TIGER-Lab/MMLU-Pro
      engine run multiple-choice --dataset replies.jsonl --columns response=model_outputs
    """

    has_majority = True
    gold_type = Key
    gold_columns = (*options.LISTS, options.CORRECT, "A")
    other_columns = (
        *(_QUESTION, _ID, *options.INCORRECT, *options.LETTERED),
        *(name.partition(".")[0] for name in options.GOLDS),
    )
    subset_columns = (*SUBSET_COLUMNS, "Subject", "High-level domain")

    def read(self, row: Row[Any], fields: Fields) -> Problem[Key]:
        prompt, _ = question_of(row, with_prompt_from(fields, [_QUESTION]))
        if not options.needs_shuffling(fields):
            key = options.key_in(row, fields)
        elif shown := options.key_as_shown(row, fields, as_text(prompt, speakers=False)):
            key = shown
        elif self._knows_the_order:
            key = options.shuffled_key(row, fields, self.seed)
        else:
            raise row.error(
                "the order in which its options were shown is unknown: list them in `options`, "
                "with the right one's letter in `answer`"
            )
        name = name_in(row, fields) or row.written(fields.get(_ID))
        return Problem(prompt, key, name, context=key.listed)

    def applies_to(self, fields: Fields) -> bool:
        golds = [*map(fields.get, (options.CORRECT, "reward_model", *options.GOLDS))]
        has_column = not fields.keys().isdisjoint(options.GOLDS)
        return super().applies_to(fields) and (any(map(is_given, golds)) or not has_column)

    def instruct(self, question: str, gold: Key) -> str:
        parts = [question] if gold.listed in question else [question, gold.listed]
        return "\n\n".join([*parts, _INSTRUCTION])

    @classmethod
    def context_of(cls, gold: Any) -> str:
        return convert(gold, Key).listed

    def shown(self, gold: Key) -> Fields:
        return {
            "options": gold.options,
            "letters": [*gold.letters],
            "lettered_options": gold.listed,
        }

    def own_part(self, reply: Completion, gold: Key) -> Completion:
        return before_next_question(reply, partial(reading.is_another_question, key=gold))

    async def grade(
        self, reply: Completion, gold: Key, prompt: Sequence[Message], ports: Ports
    ) -> Outcome:
        if (letter := reading.choice_in(reply.answer, gold)) is None:
            return replace(NO_ANSWER, detail={"gold": gold.letter})
        return Outcome(score=letter == gold.letter, detail={"answer": letter, "gold": gold.letter})

    async def grade_unanswered(
        self, reply: Completion, gold: Key, prompt: Sequence[Message], ports: Ports
    ) -> dict[str, Any]:
        return {"gold": gold.letter}

    @property
    def _knows_the_order(self) -> bool:
        """A run's folder has the order beside each response, and the join checks it."""
        saved = self.responses
        return bool(self.members) or (
            isinstance(saved, str | PathLike) and is_run_folder(Path(saved))
        )
