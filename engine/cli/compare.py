"""Compare runs with the first, item by item.

Intervals are clustered where items share a prompt, and widened for the number of comparisons.

Example: engine compare runs/old runs/new --max-drop 0.02
"""

import argparse
from pathlib import Path

from engine.analysis.compare import Comparison, Flips, compare
from engine.analysis.figures import percent
from engine.analysis.margins import finding_of
from engine.api.records import Estimate
from engine.cli.terminal import plain, print_json, print_table, say
from engine.errors import InputError

_GATES = {
    "passed": "passed: a drop of more than {} points is ruled out",
    "regression": "failed: found a regression of more than {} points",
    "inconclusive": "failed: not enough data to rule out a drop of more than {} points",
}


def configure(parser: argparse.ArgumentParser, words: list[str]) -> None:
    parser.add_argument("baseline", type=Path, metavar="BASELINE", help="A run's folder.")
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="Runs on the same data.")
    parser.add_argument(
        "--max-drop",
        type=float,
        metavar="FRACTION",
        help="Exit 1 unless a larger drop is ruled out. 0.02 is two points.",
    )
    parser.add_argument(
        "--flips",
        type=int,
        default=20,
        metavar="N",
        help="Ids to list each way (default: %(default)s).",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of tables.")


def main(arguments: argparse.Namespace) -> int:
    max_drop = arguments.max_drop
    if max_drop is not None and not 0 <= max_drop < 1:
        raise InputError("--max-drop is a fraction from 0 to 1: two points are 0.02")
    comparisons = compare(
        arguments.baseline, *arguments.runs, max_drop=max_drop, flips=arguments.flips
    )
    for comparison in comparisons:
        if not arguments.json:
            _print(comparison)
        if comparison.gate:
            finding = _GATES[comparison.gate].format(percent(max_drop))
            say(f"{comparison.run}: the gate {finding}.{_advice(comparison)}")
    if arguments.json:
        print_json(comparisons)
    return int(any(each.gate not in (None, "passed") for each in comparisons))


def _advice(comparison: Comparison) -> str:
    if comparison.gate != "inconclusive":
        return ""
    if comparison.unproven:
        return f" {comparison.unproven:,} item(s) lack a score in one run, and count against it."
    if needed := comparison.items_to_decide:
        return f" At these rates, about {needed:,} items would decide it, not {comparison.items:,}."
    if comparison.decided:
        return " A rule stopped the run too early for this drop. Run it without that rule."
    return " The difference is so close to that drop that no number of items would decide it."


def _print(comparison: Comparison) -> None:
    if comparison.decided:
        print(plain(comparison.decided))
    if comparison.items:
        _print_differences(comparison)
    else:
        print(plain(f"{comparison.run} and {comparison.baseline} have no finished item in common."))
    unfinished = [
        (comparison.baseline, comparison.unfinished_in_baseline),
        (comparison.run, comparison.unfinished),
    ]
    for run, count in unfinished:
        if count:
            print(plain(f"{run} has no score for {count:,} item(s), which are left out."))
    for note in comparison.notes:
        print(plain(note))
    print(flush=True)


def _print_differences(comparison: Comparison) -> None:
    c = comparison
    scores = f"{c.run} ({percent(c.score)}) against {c.baseline} ({percent(c.baseline_score)})"
    print(plain(f"{scores}, as the plain mean of {c.items:,} items\n"))
    subsets = c.subsets if len(c.subsets) > 1 else {}
    rows = [_row("all", c.difference, c.finding)]
    rows += [_row(name, figure, finding_of(figure)) for name, figure in subsets.items()]
    print_table(["subset", "difference", "95% interval", "finding"], rows)
    print()
    for name, flips in (("Gained", c.gained), ("Lost", c.lost)):
        print(plain(f"{name} {flips.count:,}{_listed(flips)}"))


def _row(name: str, figure: Estimate, finding: str) -> list[str]:
    interval = f"{100 * figure.low:+.1f} to {100 * figure.high:+.1f}"
    return [name, f"{100 * figure.value:+.2f}", interval, finding]


def _listed(flips: Flips) -> str:
    more = ", …" if flips.count > len(flips.ids) else ""
    return f": {', '.join(flips.ids)}{more}" if flips.ids else ""
