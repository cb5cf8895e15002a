"""Conclusions in words."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from engine.analysis.endings import Ending
from engine.analysis.figures import listed, points
from engine.analysis.margins import Margin
from engine.api.records import Decision, Estimate

_MOST_GATES_IN_FULL = 3


def of_ranking(first: Sequence[str], figure: Estimate, behind: Mapping[str, Margin | None]) -> str:
    """`first` are those with the best figure. Each margin is a run's score less the leader's."""
    if len(first) > 1:
        return f"{listed(first)} tie at {points(figure.value)}."
    opening = f"{first[0]} {'leads with' if behind else 'scores'} {points(figure.value)}"
    findings = {name: margin.finding for name, margin in behind.items() if margin}
    if not findings:
        return f"{opening}."
    if better := [name for name, finding in findings.items() if finding == "better"]:
        return f"{opening}, but with every item weighed alike it is behind {listed(better)}."
    if close := [name for name, finding in findings.items() if finding != "worse"]:
        return f"{opening}, but its lead over {listed(close)} could be chance."
    return f"{opening}, and its lead is real."


def of_margin(margin: Margin, *, with_items: bool = False) -> str:
    gap = margin.difference
    lead, low, high = (points(0 - each) for each in (gap.value, gap.high, gap.low))
    opening = f"On the {margin.items.bit_count():,} in common, the" if with_items else "The"
    verdicts = {"worse": "real", "better": "item by item, this run is the better"}
    verdict = verdicts.get(margin.finding, "it could be chance" if gap.value else "none")
    return f"{opening} leader's margin is {lead} points ({low} to {high}): {verdict}."


def of_race(decisions: Mapping[str, Decision]) -> str:
    """Those that lasted longest come first."""
    left = {name: each for name, each in decisions.items() if each.outcome != "dropped"}
    first = next(iter(decisions.values()))
    names, after = (
        listed([*left] or [*decisions]),
        f"after {first.items:,} of {first.total:,} items",
    )
    if not left:
        return f"{names} lost the race to {first.by}."
    if first.outcome == "won":
        return f"{names} won the race {after}."
    if first.outcome == "tied":
        return f"{names} tied in the race, after all {first.total:,} items."
    return f"The race is not decided {after}, with {names} still in it."


def of_gates(gates: Mapping[str, tuple[Decision | None, Ending]]) -> Iterator[str]:
    if len(gates) <= _MOST_GATES_IN_FULL:
        for name, (decision, ending) in gates.items():
            said = ending.reason if decision else f"The gate is not decided. {ending.reason}"
            yield f"{name}: {said}" if len(gates) > 1 else said
        return
    by_outcome = defaultdict[str, list[str]](list)
    for name, (decision, _) in gates.items():
        by_outcome[decision.outcome if decision else "undecided"].append(name)
    for outcome, verb in (
        ("failed", "failed"),
        ("undecided", "is undecided"),
        ("passed", "passed"),
    ):
        if outcome in by_outcome:
            yield f"The gate {verb} for {listed(by_outcome[outcome])}."


def of_unfinished(states: Mapping[str, str], unranked: Sequence[str]) -> str:
    by_state = defaultdict(list)
    for name, state in states.items():
        by_state[state].append(name)
    which = "; ".join(f"{listed(names)} ({state})" for state, names in by_state.items())
    if len(unranked) == len(states):
        return f"Not finished, and so not ranked: {which}."
    return f"Not finished: {which}." + (f" Not ranked: {listed(unranked)}." if unranked else "")
