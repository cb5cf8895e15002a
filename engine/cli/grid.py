"""A suite's grid, as a table on stdout."""

from collections.abc import Sequence

from engine.analysis.figures import dollars, points
from engine.analysis.suites import Cell, Suite
from engine.api.records import Summary
from engine.cli.tables import total_cost
from engine.cli.terminal import plain, print_table

_MARKS = {"better": "+", "worse": "-"}
_LEGEND = "+ and - mark a rise or a fall from the model above that is beyond chance."


def print_suite(suite: Suite, summaries: Sequence[Summary]) -> None:
    rows = zip(suite.models, *(map(_text, trend.cells) for trend in suite.trends), strict=True)
    metrics = ["", *(f"{trend.metric}  " for trend in suite.trends)]
    names = ["model", *(f"{trend.name}  " for trend in suite.trends)]
    print_table(names, [metrics, *rows] if any(map(str.strip, metrics)) else [*rows])
    notes = [
        f"{model} on {trend.name}: {cell.reason.rstrip('.')}."
        for trend in suite.trends
        for model, cell in zip(suite.models, trend.cells, strict=True)
        if cell.figure and cell.reason  # why a run has no figure is said on stderr
    ]
    print("", *map(plain, [*suite.answers, *notes]), total_cost(summaries), sep="\n")
    if saved := [each for each in summaries if each.reused == each.counts.planned]:
        paid = dollars(sum(each.usage.cost or 0 for each in saved))
        print(f"Of that, {paid} is for the {len(saved):,} run(s) that had already finished.")
    print(f"Scores are out of 100. {_LEGEND}")


def _text(cell: Cell) -> str:
    mark = _MARKS.get(cell.change.finding, " ") if cell.change else " "
    return f"{points(cell.figure.value) if cell.figure else cell.state} {mark}"
