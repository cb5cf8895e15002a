// The list of items, and its filters.

const PAGE = 25;
const SIGNS = {
  right: ["✓", "good"],
  partial: ["◐", "warning"],
  wrong: ["✗", "bad"],
  unreadable: ["?", "warning"],
  truncated: ["?", "warning"],
  error: ["!", "bad"],
  not_run: ["", "quiet"],
};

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

/** The places of the items that the filters let through, in order. */
function matching({ kinds, columns, disputed, overview }, filters, found) {
  const { run, subset = "", outcome, disagreement } = filters;
  const wanted = [outcome, disagreement === "votes" && "votes"].filter(Boolean);
  const fits = kinds.map(
    (kind) => kind.has(subset) && wanted.every((name) => kind.get(subset).includes(name)),
  );
  const chosen = columns.filter((_, number) => !run || overview.runs[number].folder === run);
  const changed = new Set(changedCells(overview, run).flatMap((cell) => cell.change.places));
  return (found ?? Array.from(columns[0].keys())).filter(
    (place) =>
      chosen.some((column) => fits[column[place]]) &&
      (disagreement !== "previous" || changed.has(place)) &&
      (disagreement !== "runs" || disputed.has(place)),
  );
}

function fillFilters({ outcomes, overview }) {
  const choices = {
    run: overview.runs.map((run) => [run.folder, run.name]),
    subset: [...overview.subsets]
      .sort(new Intl.Collator("en", { numeric: true }).compare)
      .map((name) => [name, name]),
    outcome: [
      ["failed", "wrong, or less than full score"],
      ["technical", "technical failures"],
      ...Object.entries(outcomes),
    ],
    disagreement: [
      ["runs", "the runs disagree"],
      ["votes", "a run's votes disagree"],
      ...(overview.suites.length ? [["previous", "changed from the model before"]] : []),
    ],
  };
  for (const [name, options] of Object.entries(choices)) {
    refill(
      $("#filters").elements[name],
      [["", "any"], ...options].map(([value, text]) => html("option", { value }, text)),
    );
  }
}

function saidView([outcome, words, more]) {
  const [sign, tone] = SIGNS[outcome] ?? ["", ""];
  return [
    html(`span.outcome.${tone}`, sign && `${sign} `, html("span", words)),
    more && [" ", html("span.more.quiet", more)],
  ];
}

function listView({ overview }, listed, state) {
  const present = overview.order.filter((run) => listed.some((item) => item.runs[run]));
  const [picked, others] = partition(present, (run) => overview.runs[run].folder === state.run);
  const [own] = state.disagreement === "previous" ? changedCells(overview, state.run) : [];
  const before = others.filter((run) => run === own?.change.run);
  const isPicked = picked.length && state.disagreement !== "runs";
  const shown = isPicked ? [...before, ...picked] : [...picked, ...others];
  const cell = (brief) =>
    brief
      ? [saidView(brief[0]), shown.length <= MOST_WIDE_COLUMNS && html("p.quiet", brief[1])]
      : html("span.quiet", "not in this run");
  const rows = listed.map(({ place, address: [item, task], title, runs }) => [
    [
      html("a", { href: hashOf({ ...state, item, task }), id: `item-${place}` }, item),
      html("p", title),
    ],
    ...shown.map((run) => cell(runs[run])),
  ]);
  const runs = shown.map((run) => overview.runs[run]);
  return rows.length > 0 && runsAcross("Item", runs, rows);
}

function countText({ matches, held, total, isPartial, isSearching }) {
  const opening = `${count(matches)} of ${count(total)} items`;
  const whole = "engine view shows every item.";
  if (isSearching) return `${opening} so far. Still searching…`;
  if (held < matches)
    return `${opening}. This file holds ${count(held)} of them, failures first; ${whole}`;
  return isPartial ? `${opening}, among those that this file holds; ${whole}` : `${opening}.`;
}

function pagesView(page, pages) {
  const turnTo = (to) => {
    go({ page: to });
    $("#items").scrollIntoView();
  };
  const button = (id, text, to) =>
    html("button", { id, disabled: to < 1 || to > pages, onclick: () => turnTo(to) }, text);
  return (
    pages > 1 && [
      button("earlier", "Previous page", page - 1),
      `${count(page)} of ${count(pages)}`,
      button("later", "Next page", page + 1),
    ]
  );
}
