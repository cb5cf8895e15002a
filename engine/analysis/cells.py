"""What a run made of an item: in a few bytes for the grid, and in a few words for a reader."""

from msgspec import Struct

from engine.analysis.items import UNFINISHED, Kind
from engine.api.descriptions import Description, as_text, mark_for
from engine.api.records import Result

MARKS = ("right", "partial", "wrong")
WORDS = {
    "right": "right",
    "partial": "partly right",
    "wrong": "wrong",
    "scored": "scored",
    "unreadable": "unreadable",
    "truncated": "cut off",
    "error": "error",
    "not_run": "not run",
}
"""For each outcome, which is an item's mark, or else its status."""

_FAULTS = ("unreadable", "truncated", "error")


class Cell(Struct, frozen=True, gc=False):
    """Most items share theirs with many others."""

    outcome: str
    score: float | None = None
    """As it enters the headline, so a checklist's may be below 0."""
    subsets: tuple[tuple[str, float | None], ...] = ()
    is_split: bool = False
    has_lost_votes: bool = False
    is_game: bool = False
    """Its score is one model's share of a game, so a low one is no failure."""

    @classmethod
    def of(cls, kind: Kind, result: Result, said: Description) -> "Cell":
        return cls(
            said.mark or result.status,
            None if result.status in UNFINISHED else kind.score_of(result),
            tuple(kind.subsets_of(result).items()),
            said.is_split,
            said.has_lost_votes,
            kind.ranks_models,
        )

    def within(self, subset: str) -> "Cell":
        """An item can pass in a subset, such as one of its instructions, and fail as a whole."""
        score = dict(self.subsets)[subset]
        is_own = score is not None and score != self.score
        outcome = mark_for(score or 0) if is_own and self.outcome in MARKS else self.outcome
        return Cell(outcome, score, (), self.is_split, self.has_lost_votes, self.is_game)

    @property
    def has_failed(self) -> bool:
        """By its mark, if it has one, and otherwise by its score."""
        if self.outcome == "scored":
            return not self.is_game and self.score is not None and self.score < 1
        return self.outcome not in ("right", "not_run")

    @property
    def filters(self) -> tuple[str, ...]:
        """The names of the report's filters that let it through."""
        is_faulty = self.outcome in _FAULTS or self.has_lost_votes
        passes = {"failed": self.has_failed, "technical": is_faulty, "votes": self.is_split}
        return (self.outcome, *(name for name in passes if passes[name]))


class Said(Struct, array_like=True):
    """What happened, in a few words."""

    outcome: str
    words: str
    more: str

    @classmethod
    def of(cls, result: Result, said: Description) -> "Said":
        outcome = said.mark or result.status
        verdict = "" if said.verdict is None else as_text(said.verdict)
        score = "" if result.score is None else f"score {round(result.score, 2):g}"
        if outcome == "scored":
            words = said.outcome or verdict or WORDS[outcome]
            more = "" if said.outcome else score
        else:
            usual = score if outcome == "partial" else verdict
            words, more = WORDS[outcome], usual if said.outcome is None else said.outcome
        lost = "a vote was lost" if said.has_lost_votes and result.status == "scored" else ""
        return cls(outcome, words, "; ".join(filter(None, (more, lost))))
