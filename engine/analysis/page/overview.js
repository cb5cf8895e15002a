// The answers about whole runs. Each function gives one section's content for a group of runs.

const FIRST_SUBSETS = 100;

const runName = (run) => [run.name, run.state && html("span.state", run.state)];

function bestView(group, runs) {
  const { entries } = group;
  const scale = scaleFor(entries.map((entry) => entry.figure).filter(Boolean));
  const rows = entries.map(({ run, place, figure, gap }) => [
    [place && entries.length > 1 && `${place}. `, runName(runs[run])],
    figure ? figureText(figure) : "not ranked",
    figure && intervalBar(figure, scale),
    html("span.figure", dollars(runs[run].cost)),
    gap,
  ]);
  const headings = ["Run", `${group.metric} (95% interval)`, "", "Cost", "Is the lead real?"];
  const width = entries.some((entry) => entry.gap) ? 5 : 4;
  const rankings = entries.map((entry) => runs[entry.run]).filter((run) => run.models.length);
  const classes = { 2: "wide", 4: "words" };
  return [
    html("p.answer", group.answer),
    rankings.length
      ? rankings.map(rankingView)
      : table(
          headings.slice(0, width),
          rows.map((row) => row.slice(0, width)),
          { classes },
        ),
    group.basis.map((sentence) => html("p.quiet", sentence)),
  ];
}

function rankingView(run) {
  const ranks = ([best, worst]) => (best === worst ? `${best}` : `${best} to ${worst}`);
  const rows = run.models.map((each) => [
    each.model,
    ranks(each.rank),
    each.win_rate && figureText(each.win_rate),
    each.win_rate && intervalBar(each.win_rate),
    each.style_controlled && figureText(each.style_controlled),
    ranks(each.style_controlled_rank),
    count(each.prompts),
  ]);
  const controlled = ["Controlled for style", "Controlled rank"];
  const headings = ["Model", "Rank", "Win rate", "", ...controlled, "Prompts"];
  return [
    html("p.quiet", "Judged by ", runName(run)),
    table(headings, rows, { classes: { 3: "wide" } }),
    run.notes.filter((note) => !note.startsWith("Possible ranks")).map((n) => html("p.quiet", n)),
  ];
}

function moneyView(group, runs, width) {
  const ranked = group.entries.filter((entry) => entry.figure && !runs[entry.run].models.length);
  const priced = ranked.filter((entry) => entry.unit_cost !== null);
  if (ranked.length < 2 || ranked.every((entry) => entry.unit_cost === 0)) return null;
  const unpriced = ranked.filter((entry) => entry.unit_cost === null);
  const names = (entries) => entries.map((entry) => runs[entry.run].name).join(", ");
  const note =
    unpriced.length > 0 && `No price is known for ${names(unpriced)}. Give one with --price.`;
  if (priced.length < 2) return html("p.quiet", note);
  priced.sort((a, b) => a.unit_cost - b.unit_cost || b.figure.value - a.figure.value);
  const frontier = priced.filter((entry) => entry.is_on_frontier);
  const better = (entry) => frontier.find((other) => other.figure.value >= entry.figure.value);
  const rows = priced.map((entry) => [
    `${entry.place}. ${runs[entry.run].name}`,
    html("span.figure", dollars(entry.unit_cost)),
    entry.is_on_frontier ? "On the frontier" : `Beaten by ${names([better(entry)])}`,
  ]);
  const chartWidth = width > 700 ? 0.6 * (width - 32) : width;
  return [
    html("p.answer", `The best buys, cheapest first: ${names(frontier)}.`),
    html(
      "div.beside",
      costChart(priced, runs, group.metric, chartWidth),
      table(["Run", "1,000 items", "Value"], rows),
    ),
    note && html("p.quiet", note),
  ];
}

/** An axis from pixel `from` to pixel `to`, with round ticks that take in all the values. */
function linearAxis(values, from, to) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const rough = (most - least || most || 1) / 4;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  const first = Math.floor(least / step);
  const steps = Math.max(Math.ceil(most / step) - first, 1);
  return {
    ticks: Array.from({ length: steps + 1 }, (_, n) => (first + n) * step),
    at: (value) => from + ((to - from) * (value / step - first)) / steps,
  };
}

/** Prices that differ by orders of magnitude would crowd at one end of a linear axis. */
function costAxis(costs, from, to) {
  const [least, most] = [Math.min(...costs), Math.max(...costs)];
  if (!least || most / least < 20) return linearAxis([0, most], from, to);
  const [first, last] = [Math.floor(Math.log10(least)), Math.ceil(Math.log10(most))];
  return {
    isLogarithmic: true,
    ticks: Array.from({ length: last - first + 1 }, (_, n) => 10 ** (first + n)),
    at: (cost) => from + ((to - from) * (Math.log10(cost) - first)) / (last - first),
  };
}

function costChart(entries, runs, metric, width) {
  const [left, right, top, bottom] = [36, width - 26, 26, 290];
  const x = costAxis(
    entries.map((entry) => entry.unit_cost),
    left + 10,
    right,
  );
  const y = linearAxis(
    entries.flatMap(({ figure }) => [figure.low, figure.high]),
    bottom,
    top,
  );
  const spots = entries.map((entry) => ({
    ...entry,
    x: x.at(entry.unit_cost),
    y: y.at(entry.figure.value),
  }));
  const frontier = spots.filter((spot) => spot.is_on_frontier).map((spot) => `${spot.x},${spot.y}`);
  const across = `Cost of 1,000 items${x.isLogarithmic ? " (log scale)" : ""}. Dashed: the frontier`;
  return svg(
    "svg.chart",
    {
      width,
      height: bottom + 44,
      role: "img",
      "aria-label": `${metric} against cost, as in the table`,
    },
    svg("text", { x: 0, y: 12 }, metric),
    y.ticks.map((tick) => [
      svg("line.grid", { x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, `${+points(tick)}`),
    ]),
    x.ticks.map((tick) =>
      svg("text", { x: x.at(tick), y: bottom + 18, "text-anchor": "middle" }, dollars(tick)),
    ),
    svg("text", { x: width / 2, y: bottom + 38, "text-anchor": "middle" }, across),
    svg("polyline.frontier", { points: frontier.join(" ") }),
    spots.map((spot) => [
      svg("line.range", {
        x1: spot.x,
        x2: spot.x,
        y1: y.at(spot.figure.low),
        y2: y.at(spot.figure.high),
      }),
      svg(spot.is_on_frontier ? "circle" : "circle.beaten", { cx: spot.x, cy: spot.y, r: 5 }),
    ]),
    pointLabels(spots, runs, { left, right: width, top: top - 10, bottom }),
  );
}

/** Each name goes to the nearest free room. Where there is none, its rank stands for it. */
function pointLabels(spots, runs, area) {
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = "12px system-ui, sans-serif";
  const taken = spots.map(({ x, y }) => ({ left: x - 6, right: x + 6, top: y - 6, bottom: y + 6 }));
  const overlap = (a, b) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const isFree = (box) =>
    box.left >= area.left &&
    box.right <= area.right &&
    box.top >= area.top &&
    box.bottom <= area.bottom &&
    !taken.some((other) => overlap(box, other));
  const boxes = (text, { x, y }) => {
    const { width } = pen.measureText(text);
    const box = (left, dy) => ({
      text,
      dy,
      left,
      right: left + width,
      top: y + dy - 7,
      bottom: y + dy + 7,
    });
    // The frontier rises to the right, so these two corners are clear of it.
    return [9, -9, 24, -24, 39].flatMap((dy) => [box(x + 9, dy), box(x - 9 - width, -dy)]);
  };
  return spots.map((spot) => {
    const ranks = boxes(`${spot.place}`, spot);
    const box =
      [...boxes(`${spot.place}. ${runs[spot.run].name}`, spot), ...ranks].find(isFree) ?? ranks[0];
    taken.push(box);
    const end = box.left > spot.x ? box.left : box.right;
    return [
      Math.abs(box.dy) > 9 &&
        svg("line.grid", { x1: spot.x, y1: spot.y, x2: end, y2: spot.y + box.dy }),
      svg("text.name", { x: box.left, y: box.bottom - 3 }, box.text),
    ];
  });
}

/** `view` has the names of the subsets that items count in, and whether to show them all. */
function weakView(group, runs, view) {
  const { entries } = group;
  const figuresOf = (name) =>
    entries.map(({ subsets }) => Object.hasOwn(subsets, name) && subsets[name]);
  const mean = (figures) => figures.reduce((sum, figure) => sum + figure.value, 0) / figures.length;
  const subsets = [...new Set(entries.flatMap((entry) => Object.keys(entry.subsets)))]
    .map((name) => ({ name, mean: mean(figuresOf(name).filter(Boolean)) }))
    .sort((a, b) => a.mean - b.mean);
  const unscored = view
    .subsetsOf(group)
    .filter((name) => !subsets.some((each) => each.name === name));
  if (subsets.length + unscored.length < 2) return null;
  const link = (subset, filters, content) =>
    view.subsets.has(subset) ? itemsLink({ subset, ...filters }, content) : content;
  const cell = (name, figure, run) =>
    figure
      ? link(name, { run, outcome: figure.value < 1 ? "failed" : "" }, [
          figureText(figure),
          intervalBar(figure),
        ])
      : html("span.quiet", "no result");
  const rows = subsets.map(({ name }) => [
    link(name, {}, name),
    ...figuresOf(name).map((figure, n) => cell(name, figure, entries[n].run)),
  ]);
  const grid = (some) =>
    runsAcross(
      "Subset, weakest first",
      entries.map((entry) => runs[entry.run]),
      some,
    );
  const [shown, rest] = [rows.slice(0, FIRST_SUBSETS), rows.slice(FIRST_SUBSETS)];
  const average = entries.length > 1 ? " on average" : "";
  return [
    rows.length > 0 && [
      html(
        "p.answer",
        `The weakest is ${subsets[0].name}, at ${points(subsets[0].mean)}${average}.`,
      ),
      html(
        "p.quiet",
        "A subset's name leads to its items, and a score to that run's failures in it.",
      ),
      grid(shown),
    ],
    rest.length > 0 &&
      html("details", html("summary", `The other ${count(rest.length)} subsets`), grid(rest)),
    unscored.length > 0 && html("p.warning", `With no score yet: ${unscored.join(", ")}.`),
  ];
}

function biasView(group, runs) {
  const audited = group.entries.map((entry) => runs[entry.run]).filter((run) => run.audit.length);
  const meanings = new Map(
    audited.flatMap((run) => run.audit.map((each) => [each.name, each.meaning])),
  );
  const row = (run, { figure, fair, finding }) => [
    runName(run),
    figureText(figure),
    fair !== null && html("span.figure", points(fair)),
    intervalBar(figure, undefined, fair),
    finding,
  ];
  const figureView = ([name, meaning]) => [
    html("h3", `${meaning} `, html("span.quiet", name)),
    table(
      ["Run", "This judge", "A fair judge", "", "Finding"],
      audited.flatMap((run) =>
        run.audit.filter((each) => each.name === name).map((each) => row(run, each)),
      ),
      { name: "table.audit", classes: { 3: "wide", 4: "words" } },
    ),
  ];
  return meanings.size ? [...meanings].map(figureView) : null;
}

function runsView(group, runs) {
  return group.entries.map((entry) => runView(runs[entry.run], runs.length === 1));
}

function runView(run, isOpen) {
  const scale = scaleFor(Object.values(run.metrics));
  const rows = Object.entries(run.metrics).map(([name, figure]) => [
    name,
    figureText(figure),
    intervalBar(figure, scale),
    run.reference_metrics[name] && points(run.reference_metrics[name].value),
  ]);
  const outcomes = Object.entries(run.outcomes).map(
    ([name, n]) => `${count(n)} ${OUTCOMES[name].word}`,
  );
  const tokens = run.tokens ? `${count(run.tokens)} tokens; cost ` : "Cost ";
  return html(
    "details",
    { open: isOpen || Boolean(run.state) },
    html(
      "summary",
      html("b", runName(run)),
      " ",
      html("span.quiet", `${run.benchmark}, in ${run.folder}`),
    ),
    html(
      "p",
      outcomes.length > 0 && `Items: ${outcomes.join(", ")}. `,
      `${tokens}${dollars(run.cost)}.`,
    ),
    run.notes.map((note) => html("p", note)),
    rows.length > 0 &&
      table(["Metric", "Score", "", "By the original harness"], rows, { classes: { 2: "wide" } }),
  );
}
