// A suite: its grid of models by columns, and each column's trend.

const TREND = { width: 260, height: 150, left: 32, top: 8, right: 10, bottom: 24 };
const MARKS = { better: ["▲", "good"], worse: ["▼", "bad"] };

function suitesView({ suites, runs }) {
  return suites.map((suite) => [
    suites.length > 1 && html("h3", suite.title),
    suite.answers.map(answerView),
    suiteGrid(suite, runs),
    html(
      "p.quiet",
      "▲ and ▼ mark a change from the model above that is beyond chance. ",
      "A score leads to the items that changed.",
    ),
    suite.trends.map(({ name, cells }) =>
      cells.map(
        ({ reason }, n) => reason && html("p.warning", `${suite.models[n]} on ${name}: ${reason}`),
      ),
    ),
    suite.models.length > 1 &&
      html(
        "div.trends",
        suite.trends.map((trend) => trendChart(trend, suite.models)),
      ),
  ]);
}

function suiteGrid({ models, trends }, runs) {
  const headings = trends.map(({ name, metric }) => (metric ? `${name} (${metric})` : name));
  const rows = models.map((model, n) => [
    `${n + 1}. ${model}`,
    ...trends.map(({ cells }) => suiteCell(cells[n], runs)),
  ]);
  return table(["Model", ...headings], rows, { name: "table.suite" });
}

function suiteCell({ run, figure, state, change }, runs) {
  const content = figure ? [figureText(figure), changeText(change)] : html("span.state", state);
  if (run === null) return content;
  const disagreement = change?.run == null ? "" : "previous";
  return itemsLink({ run: runs[run].folder, disagreement }, content);
}

function changeText(change) {
  if (!change) return null;
  const { difference, finding, since } = change;
  const [sign, tone] = MARKS[finding] ?? ["", "quiet"];
  const title = `${range(difference)} points against ${since}`;
  const gap = `${difference.value > 0 ? "+" : ""}${points(difference.value)}`;
  return html(`span.change.${tone}`, { title }, sign && `${sign} `, gap);
}

/** The cells that follow another model: that of the run in `folder`, or else all. */
function changedCells({ suites, runs }, folder) {
  const cells = suites.flatMap((suite) => suite.trends.flatMap((trend) => trend.cells));
  return cells.filter((cell) => cell.change && (!folder || runs[cell.run].folder === folder));
}

function trendChart({ name, metric, cells }, models) {
  const { width, height, left, top, right, bottom } = TREND;
  const scored = cells.map((cell, n) => ({ ...cell, n })).filter((cell) => cell.figure);
  if (!scored.length) return null;
  const ends = scored.flatMap(({ figure }) => [figure.low, figure.high]);
  const y = linearAxis(ends, height - bottom, top, 3);
  const x = (n) => left + ((width - left - right) * (n + 0.5)) / models.length;
  const every = Math.ceil(models.length / 10);
  const point = ({ figure, change, n }) =>
    svg(
      `g.${MARKS[change?.finding]?.[1] ?? ""}`,
      svg("title", `${models[n]}: ${points(figure.value)} (${range(figure)})`),
      svg("line.range", { x1: x(n), x2: x(n), y1: y.at(figure.low), y2: y.at(figure.high) }),
      svg("circle", { cx: x(n), cy: y.at(figure.value), r: 4 }),
    );
  const path = scored.map(({ figure, n }) => `${x(n)},${y.at(figure.value)}`).join(" ");
  const chart = svg(
    "svg.chart",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${name}, model by model` },
    y.ticks.map((tick) => [
      svg("line.grid", { x1: left, x2: width - right, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, `${+points(tick)}`),
    ]),
    models.map(
      (_, n) =>
        n % every === 0 && svg("text", { x: x(n), y: height - 6, "text-anchor": "middle" }, n + 1),
    ),
    svg("polyline.trend", { points: path }),
    scored.map(point),
  );
  return html("figure", html("figcaption", html("b", name), " ", html("span.quiet", metric)), chart);
}
