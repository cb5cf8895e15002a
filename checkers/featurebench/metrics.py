"""The share of predictions resolved and of target tests passed, overall and by subset."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from checkers.featurebench.tasks import level_of
from engine.api.records import Estimate, Result, Scores
from engine.api.stats import Sample

_LEVEL, _ATTEMPT, _REPO = range(3)
_MOST_SHOWN = {_LEVEL: 2, _ATTEMPT: 5, _REPO: 10}
_MOST_NAMED = 5


class _Figures:
    def __init__(self) -> None:
        self._overall: defaultdict[str, Sample] = defaultdict(Sample)
        self._parts: defaultdict[tuple[bool, int, str], Sample] = defaultdict(Sample)

    def add(self, result: Result, resolved: float | None, pass_rate: float) -> None:
        self._overall["resolved"].add(resolved or 0.0, result.group)
        self._overall["pass_rate"].add(pass_rate, result.group)
        for kind, name in enumerate(_subset_names(result)):
            self._parts[False, kind, name].add(resolved or 0.0, result.group)
            self._parts[True, kind, f"pass_rate/{name}"].add(pass_rate, result.group)

    def add_valid(self, result: Result, resolved: float | None, pass_rate: float) -> None:
        self._overall["resolved/valid"].add(resolved or 0.0, result.group)
        self._overall["pass_rate/valid"].add(pass_rate, result.group)

    def metrics(self, *, with_valid: bool) -> dict[str, Estimate]:
        return {
            name: sample.estimate()
            for name, sample in self._overall.items()
            if with_valid or not name.endswith("/valid")
        }

    def subsets(self) -> dict[str, Estimate]:
        return {key[-1]: self._parts[key].estimate() for key in self._keys()}

    def resolved_by(self, kind: int) -> dict[str, float]:
        return {key[-1]: self._parts[key].mean for key in self._keys() if key[:2] == (False, kind)}

    def _keys(self) -> list[tuple[bool, int, str]]:
        return sorted(self._parts, key=lambda key: (*key[:2], _naturally(key[2])))


def score(results: Iterable[Result]) -> Scores:
    ours, theirs, outcomes = _Figures(), _Figures(), Counter[str]()
    validity: dict[str, str | None] = {}
    kept: set[str] = set()
    online: set[str] = set()
    for result in results:
        validity[result.id] = found = result.metadata.get("validity")
        for figures, resolved, rate in (
            (ours, result.score, result.detail.get("pass_rate", 0.0)),
            (theirs, result.reference_score, result.detail.get("reference_pass_rate", 0.0)),
        ):
            if figures is ours and resolved is None:
                continue
            figures.add(result, resolved, rate)
            if found in (None, "valid"):
                figures.add_valid(result, resolved, rate)
        if outcome := result.detail.get("outcome"):
            outcomes[outcome] += 1
        if result.detail.get("solution_kept"):
            kept.add(result.id)
        if result.detail.get("needs_network"):
            online.add(result.id)
    is_validated = any(validity.values())
    shown, left_out = _table(ours)
    return Scores(
        metrics=ours.metrics(with_valid=is_validated),
        subsets=ours.subsets(),
        reference_metrics=theirs.metrics(with_valid=is_validated),
        reference_subsets=theirs.subsets(),
        notes=[
            *_counted(outcomes),
            *left_out,
            *_on_validity(validity),
            *_on_solutions(kept),
            *_on_network(online),
        ],
        detail={
            "outcomes": dict(outcomes),
            "subsets_shown": shown,
            "needs_network": sorted(online, key=_naturally),
        },
    )


def score_validation(results: Iterable[Result]) -> Scores:
    valid, outcomes, invalid = Sample(), Counter[str](), {}
    for result in results:
        valid.add(result.score)
        if outcome := result.detail.get("outcome"):
            outcomes[outcome] += 1
        if outcome and outcome != "valid":
            invalid[result.id] = {"outcome": outcome, "reason": result.detail["reason"]}
    named = [
        "{}: {outcome}: {reason}".format(name, **invalid[name])
        for name in sorted(invalid, key=_naturally)
    ]
    return Scores(
        metrics={"valid": valid.estimate()} if valid else {},
        notes=[*_counted(outcomes), *named],
        detail={"outcomes": dict(outcomes), "invalid": invalid},
    )


def subsets_of(result: Result) -> dict[str, float | None]:
    """What the item earned in each subset that it is in."""
    names, rate = _subset_names(result), result.detail.get("pass_rate", 0.0)
    return dict.fromkeys(names, result.score) | {f"pass_rate/{name}": rate for name in names}


def _subset_names(result: Result) -> tuple[str, str, str]:
    return f"lv{level_of(result.id)}", f"attempt_{result.attempt}", result.subset or ""


def _table(figures: _Figures) -> tuple[list[str], list[str]]:
    """The subsets that are worth a row, and a line for each kind that has too many."""
    shown: list[str] = []
    lines = []
    for kind, most in _MOST_SHOWN.items():
        resolved = figures.resolved_by(kind)
        if len(resolved) > most:
            low, high = min(resolved.values()), max(resolved.values())
            what = "attempts" if kind == _ATTEMPT else "repositories"
            lines.append(
                f"The {len(resolved)} {what} resolve from {low:.1%} to {high:.1%}; "
                "summary.json has each."
            )
        elif len(resolved) > 1:
            shown += resolved
    return shown, lines


def _counted(outcomes: Counter[str]) -> list[str]:
    counted = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    return [f"Outcomes: {counted}."] if outcomes else []


def _on_validity(validity: Mapping[str, str | None]) -> Iterator[str]:
    if not any(validity.values()):
        return
    for finding in sorted(set(filter(None, validity.values())) - {"valid"}):
        tasks = _some(name for name, found in validity.items() if found == finding)
        yield f"Left out of the figures for valid tasks ({finding}): {tasks}."
    if unchecked := sum(found is None for found in validity.values()):
        yield f"{unchecked:,} task(s) have not been through --validate, and count as valid."


def _on_solutions(kept: set[str]) -> Iterator[str]:
    if kept:
        yield f"The original solution had to stay for some of the tests of: {_some(kept)}."


def _on_network(online: set[str]) -> Iterator[str]:
    if online:
        yield f"These tasks had a network, as their gold patch needs one: {_some(online)}."


def _some(names: Iterable[str]) -> str:
    listed = sorted(names, key=_naturally)
    more = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + more


def _naturally(name: str) -> list[tuple[int, str]]:
    """A key by which 2 comes before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [(len(part) if place % 2 else 0, part) for place, part in enumerate(parts)]
