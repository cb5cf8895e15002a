"""What a summary says of a judge, beside its accuracy."""

from collections.abc import Iterable, Iterator

from checkers.audit import Audit
from engine.records import Result


class Observer:
    """Looks at results on their way to being scored."""

    def __init__(self) -> None:
        self.audit = Audit()
        self.answered = self.ratings = self.unreadable_ratings = 0

    def watch(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            detail = result.detail
            self.answered += bool(detail)
            if "votes" in detail:
                self.audit.add_ranking(detail)
            elif detail:
                values = [vote["rating"] for votes in detail["ratings"] for vote in votes]
                self.ratings += len(values)
                self.unreadable_ratings += values.count(None)
            yield result

    def notes(self, votes: int) -> Iterator[str]:
        if self.ratings and votes > 1:
            yield "An answer's rating is the mean of the panel's readable ratings."
        if self.unreadable_ratings:
            yield f"Unreadable ratings: {self.unreadable_ratings:,} of {self.ratings:,}."


def comparability(obstacles: list[str]) -> str:
    if obstacles:
        return f"Not comparable with the leaderboard: {'; '.join(obstacles)}."
    return "The reference figures are comparable with the leaderboard."
