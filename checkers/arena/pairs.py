"""An arena's items: two models' answers to one turn of one prompt."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from checkers.arena.answers import Prompt
from checkers.conversations.messages import as_text
from checkers.responses.layouts import MISSING, Response
from checkers.responses.turns import exchanges, padded
from engine.api.models import Message
from engine.api.records import Item
from engine.datasets.rows import Data

Sample = Sequence[Response]
"""One model's answer to each turn."""


class Pair(Struct, frozen=True, omit_defaults=True):
    """Two models' answers to one prompt. A baseline comes second."""

    prompt: list[Message]
    models: tuple[str, str]
    answers: tuple[str, str]
    cut_off: tuple[str, ...] = ()
    """The models whose answers reached their token limit. They are judged as they are."""
    failed: tuple[str, ...] = ()
    before: tuple[list[Message], ...] = ()
    """In a later turn, what each model and the user have said since the prompt."""
    theirs: Sequence[Response] = ()
    """If the first model has still to answer, the second's answer to each turn."""
    later_turns: Sequence[str] = ()
    """The questions that it has still to be asked after the prompt."""

    @classmethod
    def of(
        cls,
        prompt: list[Message],
        later: Sequence[str],
        sides: dict[str, Sample],
        turn: int,
    ) -> "Pair":
        (a, first), (b, second) = now = [(model, sides[model][turn]) for model in sides]
        return cls(
            prompt,
            (a, b),
            (first.text or "", second.text or ""),
            tuple(model for model, answer in now if answer.finish == "length"),
            tuple(model for model, answer in now if answer.problem),
            tuple(exchanges(each[:turn], later) for each in sides.values() if turn),
        )

    def shown(self, side: int) -> str:
        """One model's answer, after its own earlier turns."""
        earlier = self.before[side] if self.before else []
        return as_text([*earlier, Message("assistant", self.answers[side])])


def saved_pairs(
    prompt: Prompt, samples: dict[str, Sequence[Sample]], data: Data
) -> Iterator[Item[Pair]]:
    """Two models' items. An id names only those two, so that a model can be added later."""
    a, b = samples
    shown, metadata = prompt.shown_for(a, b)
    players, absent = " vs ".join(sorted((a, b))), [padded([MISSING], len(prompt.later) + 1)]
    ours, theirs = (each or absent for each in samples.values())
    for number in range(max(len(ours), len(theirs))):  # the model with fewer repeats its samples
        sides = {a: ours[number % len(ours)], b: theirs[number % len(theirs)]}
        for turn in range(len(prompt.later) + 1):
            if silent := [m for m in sides if sides[m][turn].problem in ("missing", "null")]:
                data.skip(f"pairs with no answer from {silent[0]}")
                continue
            name = f"turn {turn + 1}: {players}" if prompt.later else players
            yield _item(
                prompt,
                name,
                Pair.of(shown, prompt.later, sides, turn),
                number + 1,
                f"{a} vs {b}",
                (prompt.turns, a, b, *prompt.later[:turn]),
                metadata | ({"turn": turn + 1} if prompt.later else {}),
            )


def challenges(
    prompt: Prompt, models: tuple[str, str], theirs: Sequence[Sample], samples: int, data: Data
) -> Iterator[Item[Pair]]:
    """The items of a model that has still to answer. Each has all of the prompt's turns.

    Only their data names that model, so that its run can be compared with another model's.
    """
    _, opponent = models
    shown, metadata = prompt.shown_for(opponent, opponent)
    for number in range(samples):
        answers = theirs[number % len(theirs)] if theirs else [MISSING]
        if any(answer.problem in ("missing", "null") for answer in answers):
            data.skip(f"pairs with no answer from {opponent}")
            continue
        failed = (opponent,) if any(answer.problem for answer in answers) else ()
        pair = Pair(shown, models, ("", ""), (), failed, theirs=answers, later_turns=prompt.later)
        name, task = f"vs {opponent}", (prompt.turns, opponent, *prompt.later)
        yield _item(prompt, name, pair, number + 1, name, task, metadata)


def _item(
    prompt: Prompt,
    name: str,
    pair: Pair,
    attempt: int,
    subset: str,
    task: object,
    metadata: dict[str, object],
) -> Item[Pair]:
    return Item(
        f"{prompt.id}/{name}",
        pair,
        attempt,
        subset,
        prompt.group,
        task,
        prompt.row.origin if prompt.row else f"the prompt {prompt.id}",
        metadata=metadata,
        key=prompt.key and f"{prompt.key}/{name}",
    )
