// The list of items, its filters, and one item in full.

const PAGE = 25;
const LONGEST_INLINE = 90;
const MOST_OPEN_INPUTS = 12;
const MOST_OPEN_CALLS = 6;
const OUTCOMES = {
  right: { word: "right", sign: "✓", tone: "good" },
  partial: { word: "partly right", sign: "◐", tone: "warning" },
  wrong: { word: "wrong", sign: "✗", tone: "bad" },
  scored: { word: "scored", sign: "", tone: "" },
  unreadable: { word: "unreadable", sign: "?", tone: "warning" },
  truncated: { word: "cut off", sign: "?", tone: "warning" },
  error: { word: "error", sign: "!", tone: "bad" },
  not_run: { word: "not run", sign: "", tone: "quiet" },
  absent: { word: "not in this run", sign: "", tone: "quiet" },
};
const SAID_BY_OUTCOME = ["chosen", "rejected", "followed", "not followed"];
const NO_RESULT = ["absent", "not_run", "error"];

/** The filters, the page of the list and the open item are all kept in the URL. */
const currentState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function hashOf(state) {
  return `#${new URLSearchParams(Object.entries(state).filter(([, value]) => value !== "" && value != null))}`;
}

function go(changes, { replace = false } = {}) {
  const hash = hashOf({ ...currentState(), ...changes });
  if (replace) location.replace(hash);
  else location.hash = hash;
}

function itemsLink(filters, content) {
  const toList = () => setTimeout(() => goTo($("#items")));
  return html("a", { href: hashOf(filters), onclick: toList }, content);
}

function goTo(section) {
  const heading = section.querySelector("h2");
  heading.tabIndex = -1;
  heading.focus({ preventScroll: true });
  section.scrollIntoView();
}

function cellOf([outcome, score, verdict, hasSplitVotes, subsets]) {
  return { outcome, score, verdict, hasSplitVotes, subsets: new Map(subsets) };
}

/** In a subset, such as one of its instructions, an item can pass although it fails as a whole. */
function hasFailed(cell, subset) {
  if (["absent", "not_run"].includes(cell.outcome)) return false;
  if (!["right", "partial", "wrong", "scored"].includes(cell.outcome)) return true;
  return ((subset ? cell.subsets.get(subset) : cell.score) ?? 1) < 1;
}

/** The places of the items that the filters let through, in order. */
function matching({ cells, columns }, { run, subset, outcome, disagreement }, found) {
  const fits = cells.map(
    (cell) =>
      cell.outcome !== "absent" &&
      (!subset || cell.subsets.has(subset)) &&
      (!outcome || (outcome === "failed" ? hasFailed(cell, subset) : cell.outcome === outcome)) &&
      (disagreement !== "votes" || cell.hasSplitVotes),
  );
  const answers = cells.map(
    (cell) => !NO_RESULT.includes(cell.outcome) && `${cell.score} ${cell.verdict}`,
  );
  const runsDiffer = (place) => {
    const given = columns.map((column) => answers[column[place]]).filter(Boolean);
    return given.some((answer) => answer !== given[0]);
  };
  const chosen = columns[run] ? [columns[run]] : columns;
  return (found ?? Array.from(columns[0].keys())).filter(
    (place) =>
      chosen.some((column) => fits[column[place]]) &&
      (disagreement !== "runs" || runsDiffer(place)),
  );
}

function fillFilters({ cells, overview }, subsets) {
  const present = new Set(cells.slice(1).map((cell) => cell.outcome));
  const outcomes = Object.entries(OUTCOMES).filter(([name]) => name !== "absent");
  const choices = {
    run: overview.runs.map((run, number) => [number, run.name]),
    subset: [...subsets]
      .sort(new Intl.Collator("en", { numeric: true }).compare)
      .map((name) => [name, name]),
    outcome: [
      ["failed", "less than full score"],
      ...outcomes
        .filter(([name]) => present.has(name) || name === "error")
        .map(([name, { word }]) => [name, word]),
    ],
    disagreement: [
      ["runs", "the runs disagree"],
      ["votes", "a run's votes disagree"],
    ],
  };
  for (const [name, options] of Object.entries(choices)) {
    const select = $("#filters").elements[name];
    if (select.length === options.length + 1) continue; // refilling would close it under the pointer
    fill(
      select,
      [["", "any"], ...options].map(([value, text]) => html("option", { value }, text)),
    );
  }
}

/** An item that has no right answer shows its verdict and its score, and is never called wrong. */
function outcomeView({ outcome, score, verdict }) {
  const { word, sign, tone } = OUTCOMES[outcome];
  const credit = score === null ? "" : `${+score.toFixed(2)}`;
  if (outcome === "scored") {
    return [
      html("span.outcome", verdict ?? word),
      credit && html("span.quiet", ` score ${credit}`),
    ];
  }
  const said =
    outcome === "partial" ? `score ${credit}` : !SAID_BY_OUTCOME.includes(verdict) && verdict;
  return [
    html(`span.outcome.${tone}`, `${sign} ${word}`.trim()),
    said && html("span.quiet", ` ${said}`),
  ];
}

function listView({ cells, columns, overview }, listed, state, order) {
  const runs = order.filter((run) => listed.some(([place]) => columns[run][place]));
  const shown = runs.includes(Number(state.run)) ? [Number(state.run)] : runs;
  const chosen = state.disagreement === "runs" ? [...new Set([...shown, ...runs])] : shown;
  const rows = listed.map(([place, name, question, excerpts]) => [
    [
      html("a", { href: hashOf({ ...state, item: place }), id: `item-${place}` }, name),
      html("p", question),
    ],
    ...chosen.map((run) => [
      outcomeView(cells[columns[run][place]]),
      chosen.length <= 5 && html("p.quiet", excerpts[run]),
    ]),
  ]);
  return (
    rows.length > 0 &&
    runsAcross(
      "Item",
      chosen.map((run) => overview.runs[run]),
      rows,
    )
  );
}

function countText(matches, held, total, isSearched) {
  const opening = `${count(matches)} of ${count(total)} items`;
  const whole = "engine view shows every item.";
  if (held < matches)
    return `${opening}. This file holds ${count(held)} of them, failures first; ${whole}`;
  return isSearched ? `${opening}, among those that this file holds; ${whole}` : `${opening}.`;
}

function pagesView(page, pages) {
  const button = (id, text, to) =>
    html("button", { id, disabled: to < 1 || to > pages, onclick: () => go({ page: to }) }, text);
  return (
    pages > 1 && [
      button("earlier", "Previous page", page - 1),
      `${count(page)} of ${count(pages)}`,
      button("later", "Next page", page + 1),
    ]
  );
}

function textView({ label, text, is_good: isGood }) {
  const [tone, sign] = isGood === undefined ? ["", ""] : isGood ? ["good", "✓ "] : ["bad", "✗ "];
  const heading = html(`span.label.${tone}`, sign, label);
  const isShort = text.length <= LONGEST_INLINE && !text.includes("\n");
  return html(
    "div.text",
    heading,
    isShort ? ` ${text || "(empty)"}` : html("pre", { tabindex: 0 }, text),
  );
}

const isAnswer = (text) => /^answer \d/.test(text.label);

/** Answers stand side by side. */
function inputsView({ inputs, missing }) {
  const first = inputs.some(isAnswer) ? inputs.findIndex(isAnswer) : inputs.length;
  return [
    missing && html("p.warning", missing),
    inputs.slice(0, first).map(textView),
    html("div.columns", inputs.filter(isAnswer).map(textView)),
    inputs
      .slice(first)
      .filter((text) => !isAnswer(text))
      .map(textView),
  ];
}

function exchangeView({ model, notes = [], prompt = [], reply = [] }, number, all) {
  const title = `Call ${number + 1} of ${all.length}: ${model}`;
  return html(
    "details.exchange",
    { open: all.length <= MOST_OPEN_CALLS },
    html("summary", html("b", title), notes.map(textView)),
    prompt.length > 0 &&
      html("details", html("summary", "The prompt as sent"), prompt.map(textView)),
    reply.length ? reply.map(textView) : html("p.quiet", "There was no reply."),
  );
}

/** What every run was given is shown once. The rest is in the runs' own columns. */
function itemView(items, runs, order) {
  const present = order.filter((run) => items[run]);
  const known = present.map((run) => items[run]).filter((item) => !item.missing);
  const has = (item, { label, text }) =>
    item.inputs.some((each) => each.label === label && each.text === text);
  const shared = { ...(known[0] ?? items[present[0]]) };
  shared.inputs = shared.inputs.filter((text) => known.every((item) => has(item, text)));
  const column = (run) =>
    html(
      "section",
      html("h3", runName(runs[run])),
      html("p", outcomeView(items[run])),
      items[run].inputs.filter((text) => !has(shared, text)).map(textView),
      items[run].findings.map(textView),
      items[run].exchanges.map(exchangeView),
    );
  // A task with many settings would push what happened out of sight.
  const size = shared.inputs.filter((text) => !isAnswer(text)).length;
  const input = html("summary", html("b", "The input"));
  return [
    html("details.text", { open: size <= MOST_OPEN_INPUTS }, input, inputsView(shared)),
    html("div.columns", present.map(column)),
  ];
}
