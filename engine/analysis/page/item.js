// One item in full: what happened, then its input, then every call.

const LONGEST_INLINE = 90;
const MOST_OPEN_INPUTS = 12;
const MOST_OPEN_CALLS = 6;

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

/** Candidates stand side by side, after the texts that come before the first of them. */
function textsView(texts) {
  const [minor, main] = partition(texts, (text) => text.is_minor);
  const first = main.findIndex((text) => text.is_candidate);
  const [candidates, after] = partition(
    main.splice(first < 0 ? main.length : first),
    (text) => text.is_candidate,
  );
  return [
    main.map(textView),
    candidates.length > 0 && html("div.columns", candidates.map(textView)),
    after.map(textView),
    minor.length > 0 && html("details", html("summary", "More"), minor.map(textView)),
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

/** What went wrong comes first. */
function happenedView({ said, explanation, findings }) {
  return [
    html("p.answer", saidView(said)),
    explanation && html("p.explanation", explanation),
    textsView(partition(findings, (text) => text.is_good === false).flat()),
  ];
}

/** What every run was given is shown once. The rest is in the runs' own columns. */
function itemView(items, runs, order) {
  const present = order.filter((run) => items[run]);
  const known = present.map((run) => items[run]).filter((item) => !item.missing);
  const has = (texts, { label, text }) =>
    texts.some((each) => each.label === label && each.text === text);
  const { inputs, missing, title } = known[0] ?? items[present[0]];
  const shared = inputs.filter((text) => known.every((item) => has(item.inputs, text)));
  const ownView = (item) => [
    textsView(item.inputs.filter((text) => !has(shared, text))),
    item.exchanges.map(exchangeView),
  ];
  const columns = (view) => {
    const column = (run) => {
      const content = html("div", view(items[run]));
      return content.hasChildNodes() && html("section", html("h3", runName(runs[run])), content);
    };
    return html("div.columns", present.map(column));
  };
  const isOpen = shared.filter((text) => !text.is_minor).length <= MOST_OPEN_INPUTS;
  return [
    title && html("p.quiet", title),
    columns(happenedView),
    html(
      "details.exchange",
      { open: isOpen },
      html("summary", html("b", "The input")),
      missing && html("p.warning", missing),
      textsView(shared),
    ),
    columns(ownView),
  ];
}
