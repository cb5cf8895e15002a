"""A row of several turns: its answers so far, and the one outcome that its turns' outcomes make."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from checkers.responses.layouts import MISSING, Response
from checkers.responses.prompts import LATER
from engine.api.descriptions import Description, Text
from engine.api.models import Message
from engine.api.records import Estimate, Outcome, Result
from engine.api.stats import Sample, clipped

BY_TURN = "by_turn"
"""The key in a result's `detail` for each turn's own, with its `status` and `score`."""


class Played(Struct, frozen=True):
    """A conversation as far as it went."""

    prompt: Sequence[Message]
    later: Sequence[str]
    answers: Sequence[Response]
    """Without reasoning. There are fewer than turns if one of them `is_last`, or failed."""
    error: str | None = None
    """Why the next turn has no answer."""

    @property
    def to_grade(self) -> Sequence[Response]:
        return self.answers if self.error else padded(self.answers, len(self.later) + 1)

    def before(self, turn: int) -> list[Message]:
        return exchanges(self.to_grade[:turn], self.later)

    @property
    def detail(self) -> dict[str, Any]:
        """What lets a run's folder be read as responses."""
        return {
            "prompt": self.prompt,
            LATER: self.later,
            "response": [answer.text for answer in self.answers],
            "finish": "failed" if self.error else self.answers[-1].finish,
        }


def exchanges(answers: Sequence[Response], later: Sequence[str]) -> list[Message]:
    """Each answer, with the question that follows it."""
    return [
        message
        for answer, question in zip(answers, later, strict=False)
        for message in (Message("assistant", answer.text or ""), Message("user", question))
    ]


def is_last(answer: Response) -> bool:
    """After an answer that is cut off or blank, there is nothing for a question to follow on."""
    return answer.finish == "length" or not (answer.text or "").strip()


def padded(answers: Sequence[Response], turns: int) -> list[Response]:
    """An answer for each turn. Those that were never asked for end as the one before them did."""
    last = answers[-1]
    rest = last if last.problem else Response("", last.finish) if is_last(last) else MISSING
    return [*answers, *[rest] * turns][:turns]


def combined(outcomes: Sequence[Outcome], error: str | None) -> Outcome:
    """The mean of the turns' scores. There is none unless each turn has one."""
    detail: dict[str, Any] = {
        BY_TURN: [{"status": each.status, "score": each.score, **each.detail} for each in outcomes]
    }
    if error:
        return Outcome(score=None, status="error", error=error, detail=detail)
    scores = [each.detail.get("raw_score", each.score) for each in outcomes]
    if None in scores:
        return Outcome(score=None, status=outcomes[scores.index(None)].status, detail=detail)
    if (mean := fmean(scores)) < 0:
        detail["raw_score"] = mean
    is_scored = any(each.status == "scored" for each in outcomes)
    return Outcome(score=max(mean, 0), status="scored" if is_scored else "truncated", detail=detail)


def turns_of(result: Result) -> list[Result]:
    """A result for each turn that was graded. A row's turns are one cluster."""
    if BY_TURN not in result.detail:
        return [result]
    return [
        replace(
            result,
            status=turn["status"],
            score=turn["score"],
            detail={name: turn[name] for name in turn if name not in ("status", "score")},
            error=None,
            group=result.group or result.id,
            metadata={**result.metadata, "turn": number},
        )
        for number, turn in enumerate(result.detail[BY_TURN], 1)
    ]


class EveryTurn(Struct):
    """The turns of some results. It can be iterated as often as they can."""

    results: Iterable[Result]

    def __iter__(self) -> Iterator[Result]:
        return chain.from_iterable(map(turns_of, self.results))


def figures_by_turn(
    results: Iterable[Result], score_of: Callable[[Result], float | None]
) -> dict[str, Estimate]:
    samples = defaultdict[int, Sample](Sample)
    for turn in EveryTurn(results):
        samples[turn.metadata.get("turn", 1)].add(score_of(turn), turn.group)
    return {f"turn_{n}": clipped(samples[n]) for n in sorted(samples) if samples[n]}


def describe_turns(whole: Description, turns: Sequence[Description]) -> Description:
    """`whole` describes the row without its `BY_TURN`."""
    numbered = [(f"turn {number}", each) for number, each in enumerate(turns, 1)]
    findings = (
        replace(text, label=f"{name}: {text.label}")
        for name, each in numbered
        for text in each.findings
    )
    votes = (
        replace(vote, notes=[Text("about", name), *vote.notes])
        for name, each in numbered
        for vote in each.votes
    )
    return replace(
        whole,
        verdict=[each.verdict for each in turns] or None,
        reply="\n\n".join(f"{name.capitalize()}: {each.reply}" for name, each in numbered),
        findings=chain(whole.findings, findings),
        votes=votes,
        is_split=any(each.is_split for each in turns),
        has_lost_votes=any(each.has_lost_votes for each in turns),
    )


def without_turns(result: Result) -> Result:
    return replace(result, detail={k: v for k, v in result.detail.items() if k != BY_TURN})
