// Builds elements and writes figures. Text only ever enters the page as text nodes.

const MOST_WIDE_COLUMNS = 5;

const $ = (selector) => document.querySelector(selector);

/** `name` is a tag with any classes, as in "p.quiet". Attributes, if any, come before children. */
function build(namespace, name, parts) {
  const [tag, ...classes] = name.split(".").filter(Boolean);
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element[key] = value;
    else if (value !== false && value != null) element.setAttribute(key, value);
  }
  return fill(element, parts);
}

const html = (name, ...parts) => build("http://www.w3.org/1999/xhtml", name, parts);
const svg = (name, ...parts) => build("http://www.w3.org/2000/svg", name, parts);

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Fills an element anew if its content has changed. The reader's place in it stays. */
function refill(element, content) {
  const all = (selector, root = element) => [...root.querySelectorAll(selector)];
  const fresh = fill(element.cloneNode(), content);
  const open = all("details").map((details) => details.open);
  all("details", fresh).forEach((details, n) => (details.open = open[n] ?? details.open));
  if (fresh.isEqualNode(element)) return;
  const focused = all("a, button, summary").indexOf(document.activeElement);
  const scrolled = all(".scroller").map((scroller) => scroller.scrollLeft);
  element.replaceChildren(...fresh.childNodes);
  all(".scroller").forEach((scroller, n) => scrolled[n] && (scroller.scrollLeft = scrolled[n]));
  const control = all("a, button, summary")[focused];
  (control?.disabled ? all("button:enabled")[0] : control)?.focus({ preventScroll: true });
}

const partition = (list, test) => [list.filter(test), list.filter((each) => !test(each))];

/**
 * The first cell of each row is its heading. `classes` gives columns' classes, by number.
 * A column with nothing in it is left out.
 */
function table(headings, rows, { name = "table", classes = {} } = {}) {
  const used = [...headings.keys()].filter((n) => rows.some((row) => row[n]));
  const cell = (content, n) =>
    n === 0
      ? html("th", { scope: "row" }, content)
      : html(`td.${classes[n] ?? ""}`, { "data-heading": headings[n] }, content);
  const head = used.map((n) => html("th", { scope: "col" }, html("span", headings[n])));
  const body = rows.map((row) => used.map((n) => cell(row[n], n)));
  const lines = (cells) => cells.map((line) => html("tr", line));
  return html("div.scroller", html(name, html("thead", lines([head])), html("tbody", lines(body))));
}

/** A table with a column for each run. */
function runsAcross(heading, runs, rows) {
  const name = `table.runs-across${runs.length > MOST_WIDE_COLUMNS ? ".many" : ""}`;
  const names = runs.map((run) => (run.state ? `${run.name} (${run.state})` : run.name));
  return table([heading, ...names], rows, { name });
}

const count = (number) => number.toLocaleString("en");
const range = (figure) => `${points(figure.low)} to ${points(figure.high)}`;

/** An exact half goes to the even digit, as it does in the sentences that Python wrote. */
function points(fraction) {
  const value = 100 * fraction;
  return (Math.abs(4 * value) % 2 === 1 ? Math.round(5 * value) / 5 : value).toFixed(1);
}

function dollars(cost) {
  if (cost === null) return "unknown";
  const digits = cost > 0 && cost < 0.1 ? { maximumSignificantDigits: 2 } : {};
  return cost.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

const figureText = (figure) =>
  html(
    "span.figure",
    { title: range(figure) },
    html("b", points(figure.value)),
    " ",
    html("span.quiet", range(figure)),
  );

/** From 0 to 100, or from -100 if a figure reaches below 0, as kappa can. */
function scaleFor(figures) {
  const low = Math.min(0, ...figures.map((figure) => Math.floor(figure.low)));
  return { low, high: Math.max(1, ...figures.map((figure) => Math.ceil(figure.high))) };
}

/** A point with its interval. The figures are written beside it, so screen readers skip it. */
function intervalBar(figure, { low, high } = scaleFor([figure]), fair = null) {
  const x = (value) => `${(100 * (value - low)) / (high - low)}%`;
  const upright = (name, value) => svg(name, { x1: x(value), x2: x(value), y1: "10%", y2: "90%" });
  return svg(
    "svg.interval",
    { "aria-hidden": "true" },
    svg("line.grid", { x1: 0, x2: "100%", y1: "50%", y2: "50%" }),
    [low, (low + high) / 2, high].map((value) => upright("line.grid", value)),
    fair !== null && upright("line.fair", fair),
    svg("line.range", { x1: x(figure.low), x2: x(figure.high), y1: "50%", y2: "50%" }),
    svg("circle", { cx: x(figure.value), cy: "50%", r: 4 }),
  );
}
