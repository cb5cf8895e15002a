"""What every set of prompts provides, whoever's words they are."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from checkers.rewardbench.pairs import Contest
from engine.digests import digest
from engine.errors import InputError
from engine.models import Message

Modifier = Literal["none", "prometheus", "Con-J", "offsetbias", "Atla", "gemini", "RISE-Judge"]
GENERAL: tuple[Modifier, ...] = ("none", "gemini")
"""The modifiers that also take two turns, or four answers."""

Order = list[int]
"""For each slot, the candidate shown there. Candidate 0 is the correct one."""


class Template(Struct, frozen=True):
    system: str | None
    """An empty one still reaches a local model's chat template."""
    user: str
    fields: Sequence[str]

    def fill(self, *values: str) -> list[Message]:
        user = Message("user", self.user.format_map(dict(zip(self.fields, values, strict=True))))
        return [user] if self.system is None else [Message("system", self.system), user]


class Wording:
    """A contest that a prompt has no room for is an `InputError`."""

    is_the_leaderboards = False

    def __init__(self, templates: Mapping[str, Template]) -> None:
        self._templates = templates

    def ranking(self, modifier: Modifier, contest: Contest, order: Order) -> list[Message]:
        if modifier in GENERAL:
            return self._general(modifier, contest, order)
        question = only_question(contest.prompt, f"the modifier {modifier} takes")
        return self._templates[modifier].fill(question, *(contest.answers[n] for n in order))

    def rating(self, prompt: Sequence[Message], answer: str, *, ties: bool) -> list[Message]:
        template = self._templates["ties" if ties else "rating"]
        return template.fill(only_question(prompt, "ratings take"), answer)

    def digest(self) -> str:
        """Changes with any word that a judge could be shown."""
        turn = Message("user", "?")
        samples = [
            self._general(modifier, Contest([turn] * length, ["!"] * size), list(range(size)))
            for modifier in GENERAL
            for length, size in ((1, 2), (3, 2), (1, 4))
        ]
        return digest((self._templates, samples))

    def _general(self, modifier: Modifier, contest: Contest, order: Order) -> list[Message]:
        raise NotImplementedError


def turns(messages: Sequence[Message]) -> list[str]:
    """The texts of a conversation, for a prompt that has no place for a system message."""
    if messages[0].role != "system" or len(messages) == 1:
        return [message.content for message in messages]
    opening, *rest = turns(messages[1:])
    return [f"{messages[0].content}\n\n{opening}", *rest]


def only_question(prompt: Sequence[Message], who: str) -> str:
    question, *later = turns(prompt)
    if later:
        raise InputError(f"`prompt` has several turns, and {who} only one")
    return question
