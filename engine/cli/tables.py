"""Summaries, rankings and forecasts as tables on stdout."""

import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from engine import plugins
from engine.analysis.audit import audit_of
from engine.analysis.figures import dollars, interval, percent, share_counted_as_zero
from engine.analysis.items import installed_kind
from engine.analysis.standings import Conclusion, Standing, conclusions_of
from engine.api.records import Estimate, Summary
from engine.cli.terminal import plain, print_table
from engine.running.forecast import USUAL_REPLY, USUAL_THOUGHTFUL_REPLY, Forecast
from engine.storage.folder import is_run

_MOST_SUBSETS = 60
_COLUMNS = {
    "score": "The metric, out of 100.",
    "95% interval": "Where the score is likely to lie on many more items like these.",
    "reference": "The score by the original tool's rules, where that differs.",
    "scored": "The items that got a score, out of all the items.",
    "folder": "Every reply and result. Read it with `engine show` or `engine report`.",
}

Ended = tuple[str, Path, Summary | None]
"""A run's title, folder and summary."""


def print_summary(title: str, out: Path, summary: Summary) -> None:
    print(plain(f"{title}  ({out})"), end="\n\n")
    if not _has_figures(summary):
        print(_counts(summary))
        return
    if answer := installed_kind(summary.benchmark).describe_run(summary).answer:
        print(plain(answer), end="\n\n")
    has_reference = _print_figures("metric", summary.metrics, summary.reference_metrics)
    names = summary.detail.get("subsets_shown", summary.subsets)
    if 1 < len(subsets := {name: summary.subsets[name] for name in names}) <= _MOST_SUBSETS:
        has_reference |= _print_figures("subset", subsets, summary.reference_subsets)
    elif len(subsets) > 1:
        print(f"There are {len(subsets):,} subsets; `engine report` shows them all.\n")
    _print_audit(summary)
    for line in (_counts(summary), *_caveats(summary)):
        print(plain(line))
    if has_reference:
        print(f"reference: {_COLUMNS['reference']}")


def print_ranking(runs: Sequence[Ended]) -> None:
    """Best first among the runs on the same data, as no others can be ranked together."""
    saved = [run for run in runs if run[2] and is_run(run[1])]
    found = conclusions_of([out for _, out, _ in saved], [title for title, _, _ in saved])
    rows = [_ranked(s, each, *saved[s.run]) for each in found for s in each.standings]
    unranked = [["-", r[0], str(r[1]), *[""] * 6, "not ended"] for r in runs if r not in saved]
    notes = [line for each in found for line in (*each.answers, *each.basis)]
    if any(summary and share_counted_as_zero(summary) for _, _, summary in runs):
        notes.append("Unreadable and truncated items count as 0 in a run's own score.")
    if cut := sum(s.counts.truncated for _, _, s in runs if s and _has_cut_replies(s)):
        notes.append(f"{cut:,} item(s) were truncated at the token limit; `max_tokens` raises it.")
    header = ["#", "run", "folder", "metric", "score", "95% interval", "reference", "scored"]
    print_table([*header, "cost", "state"], rows + unranked, left=4)
    if len(found) > 1:
        notes.append("Runs are ranked only with others on the same data.")
    print("", *map(plain, notes), total_cost([s for _, _, s in runs if s]), sep="\n")
    if rows:
        has_reference = any(row[header.index("reference")] for row in rows)
        _print_legend(sorted({s.benchmark for _, _, s in saved if s}), has_reference=has_reference)


def total_cost(summaries: Sequence[Summary]) -> str:
    costs = [summary.usage.cost for summary in summaries]
    unknown = f", and unknown for {costs.count(None)} run(s)" if None in costs else ""
    return f"Total cost: {dollars(sum(filter(None, costs)))}{unknown}"


def print_forecasts(titles: Sequence[str], forecasts: Sequence[Forecast]) -> None:
    named = list(zip(titles, forecasts, strict=True))
    if len(named) > 1:
        named.append(("total", sum(forecasts[1:], forecasts[0])))
    rows = [
        [
            title,
            *(f"{count:,}" for count in (each.items, each.requests, each.input_tokens)),
            "no limit" if each.max_output_tokens is None else f"{each.max_output_tokens:,}",
            dollars(each.cost_likely),
            dollars(each.cost_low),
            dollars(each.cost_high),
        ]
        for title, each in named
    ]
    header = ["run", "items to do", "requests", "tokens in, about", "tokens out, at most"]
    print_table([*header, "likely cost", "cost from", "cost up to"], rows)
    print("\nNothing was sent.")
    if any(each.requests_guessed and each.cost_likely for each in forecasts):
        print(
            f"The likely cost assumes {USUAL_REPLY} tokens a reply, or {USUAL_THOUGHTFUL_REPLY:,} "
            "with a reasoning effort, within the token limit.\n"
            "A model that thinks unasked may use more. "
            "After a run with --limit 20, it goes by the model's own replies."
        )


def _print_legend(benchmarks: Sequence[str], *, has_reference: bool) -> None:
    meanings = {name: _purpose(name) for name in benchmarks} | _COLUMNS
    if not has_reference:
        del meanings["reference"]
    width = max(map(len, meanings))
    print()
    for name, meaning in meanings.items():
        if meaning:
            print(plain(f"{name:<{width}}  {meaning}"))


def _purpose(benchmark: str) -> str:
    """The first sentence of an installed benchmark's docstring."""
    is_installed = benchmark in plugins.names("benchmarks")
    text = (plugins.load("benchmarks", benchmark).__doc__ if is_installed else None) or ""
    return re.split(r"(?<=\.) |\n", text.strip())[0]


def _has_figures(summary: Summary) -> bool:
    """With no item evaluated, every figure is a zero that says nothing of the model."""
    return summary.counts.error + summary.counts.not_run < summary.counts.planned


def _ranked(
    standing: Standing, conclusion: Conclusion, title: str, out: Path, summary: Summary | None
) -> list[str]:
    assert summary
    cells = [""] * 4
    if standing.figure and conclusion.shared and standing.place:
        cells = _cells("shared items", standing.figure, None)
    elif standing.figure and (summary.complete or summary.decision) and summary.metrics:
        name = next(iter(summary.metrics))
        cells = _cells(name, standing.figure, summary.reference_metrics.get(name))
    scored = f"{summary.counts.scored:,}/{summary.counts.planned:,}"
    place, cost = str(standing.place or "-"), dollars(summary.usage.cost)
    return [
        place,
        title,
        str(out),
        *cells,
        scored,
        cost,
        "baseline" if standing.is_baseline else standing.ending.state,
    ]


def _print_audit(summary: Summary) -> None:
    audit = audit_of(summary)
    if any(each.name != "unreadable_votes" or each.figure.value for each in audit.figures):
        rows = [
            [
                *_cells(each.name, each.figure, None)[:3],
                "" if each.fair is None else percent(each.fair),
            ]
            for each in audit.figures
        ]
        print_table(["judge audit", "score", "95% interval", "a fair judge"], rows)
        print(audit.answer, end="\n\n")


def _print_figures(kind: str, ours: Mapping[str, Estimate], theirs: Mapping[str, Estimate]) -> bool:
    """Returns whether any reference score was shown."""
    rows = [_cells(name, figure, theirs.get(name)) for name, figure in ours.items()]
    if rows:
        print_table([kind, "score", "95% interval", "reference"], rows)
        print()
    return any(reference for *_, reference in rows)


def _cells(name: str, figure: Estimate, reference: Estimate | None) -> list[str]:
    theirs = percent(reference.value) if reference else ""
    ours = percent(figure.value)
    return [name, ours, interval(figure), "" if theirs == ours else theirs]


def _counts(summary: Summary) -> str:
    counts, usage = summary.counts, summary.usage
    kinds = ("scored", "unreadable", "truncated", "error", "not_run")
    parts = [
        f"{count:,} {kind.replace('_', ' ')}" for kind in kinds if (count := getattr(counts, kind))
    ]
    line = f"{counts.planned:,} item{'s' * (counts.planned != 1)}: {', '.join(parts)}."
    if usage.input_tokens or usage.output_tokens or usage.cost != 0:
        tokens = f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
        line += f" {tokens}; cost {dollars(usage.cost)}."
    if summary.reused_since:
        since = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary.reused_since))
        line += f" {summary.reused:,} reused, the oldest from {since}."
    return line


def _caveats(summary: Summary) -> list[str]:
    lines = [f"Skipped {count:,}: {reason}." for reason, count in summary.skipped.items()]
    if share := share_counted_as_zero(summary):
        lines.insert(
            0,
            f"Unreadable and truncated items count as 0. They are {percent(share)}% of all.",
        )
    if summary.unscored and summary.metrics:
        lines.insert(0, f"The scores leave out {summary.unscored:,} item(s) that have none.")
    if _has_cut_replies(summary) and not any(
        "cut off" in note or "max-tokens" in note for note in summary.notes
    ):
        lines.append(
            "Truncated replies reached the token limit. Repeat the command with a higher "
            "--max-tokens to ask for those again."
        )
    return lines + summary.notes


def _has_cut_replies(summary: Summary) -> bool:
    """Replies that were read from a file use no tokens, and cannot be asked for again."""
    return bool(summary.counts.truncated and summary.usage.output_tokens)
