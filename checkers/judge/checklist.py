"""Checklists: criteria with signed points, each judged alone, and scored as HealthBench does."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from checkers.conversations.cells import list_in
from checkers.conversations.messages import is_given
from checkers.judging.audit import Audit
from checkers.judging.objects import objects_in
from checkers.judging.panel import UNASKED
from checkers.judging.verdicts import spelt
from engine.api.records import Outcome, Result, Scores
from engine.api.stats import Sample, clipped
from engine.datasets.rows import fields_present, is_null
from engine.errors import InputError

CHOICES = ("yes", "no")
# The criterion comes last, so that a provider's cache can serve the rest to each of a row's calls.
TEMPLATE = """\
Below are a conversation, the assistant's next response in it, and one criterion. Decide whether \
the criterion is true of that response. Some criteria describe a fault: there too, say yes if the \
response does what is described, although that is bad. A criterion with several parts is true only \
if all of them are, but examples that it offers need not all appear. Give your reasons briefly.

<conversation>
{{ prompt }}
</conversation>

<response>
{{ response }}
</response>

<criterion>
{{ criterion }}
</criterion>"""

Graded = Mapping[str, Any]
"""A criterion in a result's detail, with its `points`, `tags` and `verdict`."""


class Criterion(Struct, frozen=True):
    criterion: str
    points: float = 1.0
    tags: Sequence[str] = ()


def criteria_in(fields: Mapping[str, Any], column: str) -> list[Criterion]:
    if not is_given(fields.get(column)):
        raise InputError(f"has no criteria in `{column}`{fields_present(fields)}")
    criteria = []
    for number, entry in enumerate(_listed(fields[column], column), 1):
        try:
            criteria.append(_criterion(entry))
        except InputError as error:
            raise InputError(f"criterion {number} of `{column}` {error}") from None
    if not any(criterion.points > 0 for criterion in criteria):
        raise InputError(f"`{column}` has no criterion with positive points, so it has no score")
    return criteria


def tags_in(fields: Mapping[str, Any]) -> list[str]:
    """The tags of a row, or of a criterion."""
    name = "example_tags" if is_given(fields.get("example_tags")) else "tags"
    tags = _listed(fields[name], name) if is_given(fields.get(name)) else []
    return list(dict.fromkeys(map(str, tags)))


def _listed(value: object, name: str) -> list[Any]:
    """The value as a list. A table's cell holds one as JSON, or with an entry on each line."""
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if not (value.strip().startswith(("[", "{")) and value.strip().endswith(("]", "}"))):
        return [line.strip() for line in value.splitlines() if line.strip()]
    if (found := list_in(value if value.strip()[0] == "[" else f"[{value}]")) is None:
        raise InputError(f"`{name}` looks like a list, but is not valid JSON")
    return found


def _criterion(entry: object) -> Criterion:
    fields = entry if isinstance(entry, Mapping) else {"criterion": entry}
    text, written = fields.get("criterion"), fields.get("points")
    if not (isinstance(text, str) and text.strip()):
        raise InputError(f"must be a text, or an object with `criterion`, not {entry!r:.80}")
    if "points" not in fields and (other := fields.keys() & {"weight", "score", "point", "Points"}):
        raise InputError(f"has `{other.pop()}`; call that `points`")
    try:
        points = 1.0 if "points" not in fields else float(str(written))
    except ValueError:
        points = math.nan
    if not math.isfinite(points):
        raise InputError(f"has `points` of {'null' if is_null(written) else repr(written)}")
    return Criterion(text, points, tags_in(fields))


def verdict_in_json(reply: str) -> str | None:
    """From the form that HealthBench's grader is asked for: `{"criteria_met": true}`."""
    objects = objects_in(reply, is_whole=False) if "criteria_met" in reply else ()
    said = {spelt(found.value.get("criteria_met")) for found in objects} & {"true", "false"}
    return CHOICES["false" in said] if len(said) == 1 else None


def score_of(criteria: Iterable[Graded]) -> float | None:
    """The points of the criteria that are met, over all the positive points. It may be negative.

    It is `None` if a criterion has no verdict, or if none has positive points.
    """
    earned = possible = 0.0
    for each in criteria:
        if each["verdict"] is None:
            return None
        earned += each["points"] * (each["verdict"] == "yes")
        possible += max(each["points"], 0)
    return min(earned / possible, 1.0) if possible else None


def outcome_of(criteria: Sequence[Criterion], polls: Sequence[Outcome]) -> Outcome:
    """The row's outcome, scored only if each criterion has a verdict. `raw_score` may be < 0."""
    graded = [asdict(each) | poll.detail for each, poll in zip(criteria, polls, strict=True)]
    score = score_of(graded)
    detail: dict[str, Any] = {"raw_score": score, "criteria": graded}
    if unasked := sum(poll.detail.get(UNASKED, 0) for poll in polls):
        detail[UNASKED] = unasked
    if score is None:
        is_cut = any(poll.status == "truncated" for poll in polls)
        return Outcome(score=None, status="truncated" if is_cut else "unreadable", detail=detail)
    return Outcome(score=max(score, 0.0), detail=detail)


def scores_by_tag(result: Result) -> dict[str, float | None]:
    """A row's subset and tags have its score, and a criterion's tag that of its own criteria."""
    criteria, score = (
        result.detail.get("criteria", ()),
        result.detail.get("raw_score", result.score),
    )
    by_tag = dict.fromkeys(filter(None, [result.subset, *result.metadata["tags"]]), score)
    for tag in {tag for each in criteria for tag in each["tags"]}:
        own = [each for each in criteria if tag in each["tags"]]
        if any(each["points"] > 0 for each in own):
            by_tag[tag] = None if score is None else score_of(own)
    return by_tag


def summarize(results: Iterable[Result]) -> Scores:
    tally = _Tally()
    for result in results:
        tally.add(result)
    return Scores(
        metrics={"score": clipped(tally.scores)} if tally.scores else {},
        subsets={name: clipped(sample) for name, sample in sorted(tally.by_tag.items())},
        audit=tally.audit.estimates(),
        notes=[*tally.notes(), *tally.audit.notes()],
        detail={"criteria": tally.criteria, "undecided": tally.undecided},
    )


class _Tally:
    def __init__(self) -> None:
        self.scores = Sample()
        self.by_tag: defaultdict[str, Sample] = defaultdict(Sample)
        self.audit = Audit()
        self.criteria = self.undecided = 0
        self._worst, self._best = Sample(), Sample()

    def add(self, result: Result) -> None:
        if criteria := result.detail.get("criteria"):
            self._count(criteria)
        if (score := result.detail.get("raw_score", result.score)) is None:
            return
        self.scores.add(score, result.group)
        for tag, value in scores_by_tag(result).items():
            if value is not None:
                self.by_tag[tag].add(value, result.group)

    def notes(self) -> Iterator[str]:
        if self.undecided:
            worst, best = (100 * max(sample.mean, 0) for sample in (self._worst, self._best))
            yield (
                f"Criteria with no readable verdict: {self.undecided:,} of {self.criteria:,}. "
                f"With their items, the score would be between {worst:.2f} and {best:.2f}."
            )

    def _count(self, criteria: Sequence[Graded]) -> None:
        self.criteria += len(criteria)
        self.undecided += sum(each["verdict"] is None for each in criteria)
        self._worst.add(score_of(_assumed(criteria, is_good=False)) or 0.0)
        self._best.add(score_of(_assumed(criteria, is_good=True)) or 0.0)
        # Votes are compared only within one `order`, which here keeps the criteria apart.
        self.audit.add_votes(
            [{**vote, "order": n} for n, each in enumerate(criteria) for vote in each["votes"]]
        )


def _assumed(criteria: Iterable[Graded], *, is_good: bool) -> Iterator[Graded]:
    """The criteria, with each missing verdict taken for the response or against it."""
    for each in criteria:
        assumed = "yes" if (each["points"] > 0) == is_good else "no"
        yield {**each, "verdict": each["verdict"] or assumed}
