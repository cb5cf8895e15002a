// Shows the answers about whole runs, which the engine has worked out. Each function that ends in
// "Section" gives one section's content for a group of runs, or nothing if it does not apply.

const FIRST_SUBSETS = 100;
const MOST_OPEN_AUDITS = 3;

const runName = (run) => [run.name, run.state && [" ", html("span.state", run.state)]];
const answerView = (text) => text && html("p.answer", text);
const runsOf = (group, runs) => group.conclusion.standings.map(({ run }) => runs[run]);

function bestSection(group, { runs }) {
  const { answers, basis } = group.conclusion;
  const own = runsOf(group, runs).find((run) => run.table)?.table;
  return [
    answers.map(answerView),
    own ? ownTable(own) : standingsTable(group.conclusion, runs),
    basis.map((sentence) => html("p.quiet", sentence)),
  ];
}

function standingsTable({ metric, standings }, runs) {
  const scale = scaleFor(standings.map((each) => each.figure).filter(Boolean));
  const rows = standings.map(({ run, place, figure, items, remark }) => [
    [place && standings.length > 1 && `${place}. `, runName(runs[run])],
    figure ? figureText(figure) : html("span.quiet", "no score"),
    figure && place && intervalBar(figure, scale),
    html("span.figure", count(items)),
    html("span.figure", dollars(runs[run].cost)),
    remark,
  ]);
  const headings = ["Run", `${metric} (95% interval)`, "", "Items", "Cost", "Finding"];
  return table(headings, rows, { classes: { 2: "wide", 5: "words" } });
}

/** One that the benchmark gave. Its cells are texts and figures. */
function ownTable({ headings, rows }) {
  const text = (each, n) => (n ? html("span.figure", each) : each);
  const cell = (each, n) =>
    typeof each === "string" ? text(each, n) : [figureText(each), intervalBar(each)];
  return table(
    headings,
    rows.map((row) => row.map(cell)),
  );
}

function moneySection({ money, conclusion }, { runs }) {
  if (!money) return null;
  const rows = money.buys.map(({ run, place, figure, cost, beaten_by: beatenBy }) => [
    `${place}. ${runs[run].name}`,
    figureText(figure),
    html("span.figure", dollars(cost)),
    beatenBy === null ? "A best buy" : `Beaten by ${runs[beatenBy].name}`,
  ]);
  const headings = ["Run", conclusion.metric, "1,000 items", "Value"];
  return [
    answerView(money.answer),
    rows.length > 0 && [
      costChart(money.buys, runs, conclusion.metric, $("main").clientWidth),
      html("p.quiet", "The dashed line joins the best buys. Upright lines are 95% intervals."),
      table(headings, rows, { classes: { 3: "words" } }),
    ],
    money.note && html("p.quiet", money.note),
  ];
}

/** `subsets` are those that the list of items can be filtered by. */
function weakSection(group, { runs, subsets }) {
  if (!group.weakness) return null;
  const { answer, unscored } = group.weakness;
  const members = runsOf(group, runs);
  const link = (subset, filters, content) =>
    subsets.has(subset) ? itemsLink({ subset, ...filters }, content) : content;
  const cell = (name, figure, { folder }) => {
    if (!figure) return html("span.quiet", "none");
    const filters = { run: folder, outcome: figure.value < 1 ? "failed" : "" };
    return link(name, filters, [figureText(figure), intervalBar(figure)]);
  };
  const rows = group.weakness.subsets.map(([name, figures]) => [
    link(name, {}, name),
    ...figures.map((figure, n) => cell(name, figure, members[n])),
  ]);
  const grid = (some) => runsAcross("Subset, weakest first", members, some);
  const [shown, rest] = [rows.slice(0, FIRST_SUBSETS), rows.slice(FIRST_SUBSETS)];
  return [
    answerView(answer),
    rows.length > 0 && [
      html("p.quiet", "A subset's name leads to its items, and a score to that run's failures."),
      grid(shown),
    ],
    rest.length > 0 &&
      html("details", html("summary", `The other ${count(rest.length)} subsets`), grid(rest)),
    unscored.length > 0 && html("p.warning", `With no score yet: ${unscored.join(", ")}.`),
  ];
}

function biasSection(group, { runs }) {
  const audited = runsOf(group, runs).filter((run) => run.audit);
  const folding = (run) =>
    html(
      "details.row",
      { open: audited.length <= MOST_OPEN_AUDITS },
      html("summary", html("b", runName(run)), ": ", run.audit.answer),
      auditTable(run.audit),
    );
  if (!audited.length) return null;
  return [
    answerView(group.bias),
    audited.length > 1 ? audited.map(folding) : auditTable(audited[0].audit),
  ];
}

function auditTable({ figures }) {
  const rows = figures.map(({ name, meaning, figure, fair, finding }) => [
    [meaning, " ", html("span.quiet", name)],
    figureText(figure),
    fair !== null && html("span.figure", points(fair)),
    intervalBar(figure, undefined, fair),
    finding,
  ]);
  const headings = ["Figure", "This judge", "A fair judge", "", "Finding"];
  return table(headings, rows, { name: "table.audit", classes: { 3: "wide", 4: "words" } });
}

function runsSection(group, { runs }) {
  return runsOf(group, runs).map((run) => runView(run, runs.length === 1));
}

function runView(run, isOpen) {
  const scale = scaleFor(Object.values(run.metrics));
  const rows = Object.entries(run.metrics).map(([name, figure]) => [
    name,
    figureText(figure),
    intervalBar(figure, scale),
    Object.hasOwn(run.reference_metrics, name) && points(run.reference_metrics[name].value),
  ]);
  const outcomes = Object.entries(run.outcomes).map(([words, n]) => `${count(n)} ${words}`);
  const tokens = run.tokens ? `${count(run.tokens)} tokens; cost ` : "Cost ";
  return html(
    "details.row",
    { open: isOpen },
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
