// The chart of score against cost. Its names stand in a column, so that none can cover another.

const CHART = { left: 36, top: 28, leastHeight: 250, line: 15, gap: 5, leader: 14, freeSlot: 34 };

/** An axis from pixel `from` to pixel `to`, with round ticks that take in all the values. */
function linearAxis(values, from, to, wanted = 4) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const rough = (most - least || most || 1) / wanted;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => unit * factor >= rough);
  const first = Math.floor(least / step);
  const steps = Math.max(Math.ceil(most / step) - first, 1);
  return {
    ticks: Array.from({ length: steps + 1 }, (_, n) => (first + n) * step),
    at: (value) => from + ((to - from) * (value / step - first)) / steps,
  };
}

/** Prices far apart need a logarithmic axis. That has no zero, so free runs get a slot before it. */
function costAxis(costs, from, to) {
  const paid = costs.filter(Boolean);
  const [least, most] = [Math.min(...paid), Math.max(...paid)];
  if (!(most / least >= 10)) return linearAxis([0, ...paid], from, to, to - from < 300 ? 2 : 4);
  const hasFree = paid.length < costs.length;
  const start = from + (hasFree ? CHART.freeSlot : 0);
  const [low, high] = [Math.log10(least) - 0.1, Math.log10(most) + 0.1];
  const powers = Array.from(
    { length: Math.floor(high) - Math.floor(low) + 1 },
    (_, n) => Math.floor(low) + n,
  );
  const factors = high - low > 3 ? [1] : [1, 3];
  const ticks = powers
    .flatMap((power) => factors.map((factor) => factor * 10 ** power))
    .filter((tick) => 10 ** low <= tick && tick <= 10 ** high);
  return {
    isLogarithmic: true,
    ticks: hasFree ? [0, ...ticks] : ticks,
    at: (cost) => (cost ? start + ((to - start) * (Math.log10(cost) - low)) / (high - low) : from),
  };
}

const pen = document.createElement("canvas").getContext("2d");
pen.font = "12px system-ui, sans-serif";
const widthOf = (text) => pen.measureText(text).width;

/** Breaks a name between its words where it can, and otherwise between letters. */
function wrapped(name, width) {
  const words = name.split(/(?<=[ /_,=-])/);
  const lines = [""];
  for (const piece of words.flatMap((word) => (widthOf(word) > width ? [...word] : word))) {
    if (widthOf(lines.at(-1) + piece) > width) lines.push("");
    lines[lines.length - 1] += piece;
  }
  return lines;
}

/** Sets each label's `top` as near to its point as the others and the two ends allow. */
function stack(labels, top, bottom) {
  for (const label of labels) {
    label.top = Math.max(label.y - label.height / 2, top);
    top = label.top + label.height;
  }
  for (const label of labels.toReversed()) {
    bottom = label.top = Math.min(label.top, bottom - label.height);
  }
}

function costTicks(x, y) {
  let edge = -Infinity;
  return x.ticks.map((tick) => {
    const text = tick ? dollars(tick).replace(/\.00$/, "") : "free";
    const half = widthOf(text) / 2;
    if (x.at(tick) - half < edge) return null;
    edge = x.at(tick) + half + 6;
    return svg("text", { x: x.at(tick), y, "text-anchor": "middle" }, text);
  });
}

function costChart(buys, runs, metric, width) {
  const { left, top, line, leader } = CHART;
  const names = buys.map(({ run, place }) => `${place}. ${runs[run].name}`);
  const namesWidth = Math.min(Math.max(...names.map(widthOf)) + 2, 0.38 * width);
  const right = width - namesWidth - leader - 4;
  const labels = buys.map((buy, n) => {
    const lines = wrapped(names[n], namesWidth);
    return { ...buy, lines, height: line * lines.length + CHART.gap };
  });
  const needed = labels.reduce((sum, label) => sum + label.height, 0);
  const bottom = top + Math.max(needed, CHART.leastHeight);
  const costs = buys.map((buy) => buy.cost);
  const scores = buys.flatMap(({ figure }) => [figure.low, figure.high]);
  const [x, y] = [costAxis(costs, left + 14, right), linearAxis(scores, bottom, top, 6)];
  for (const label of labels) [label.x, label.y] = [x.at(label.cost), y.at(label.figure.value)];
  const frontier = labels.filter((each) => each.beaten_by === null).map(({ x, y }) => `${x},${y}`);
  labels.sort((a, b) => a.y - b.y || a.x - b.x);
  stack(labels, top - line, bottom);
  const across = `Cost of 1,000 items${x.isLogarithmic ? " (log scale)" : ""}`;
  return svg(
    "svg.chart",
    { width, height: bottom + 44, role: "img", "aria-label": `${metric} against cost` },
    svg("text", { x: 0, y: 12 }, metric),
    y.ticks.map((tick) => [
      svg("line.grid", { x1: left, x2: right, y1: y.at(tick), y2: y.at(tick) }),
      svg("text", { x: left - 6, y: y.at(tick) + 4, "text-anchor": "end" }, `${+points(tick)}`),
    ]),
    x.ticks.map((tick) =>
      svg("line.grid", { x1: x.at(tick), x2: x.at(tick), y1: top, y2: bottom }),
    ),
    costTicks(x, bottom + 18),
    svg("text", { x: left, y: bottom + 38 }, across),
    svg("polyline.frontier", { points: frontier.join(" ") }),
    labels.map(({ x, figure }) =>
      svg("line.range", { x1: x, x2: x, y1: y.at(figure.low), y2: y.at(figure.high) }),
    ),
    labels.map((label) => namedPoint(label, right)),
  );
}

function namedPoint({ x, y, place, beaten_by: beatenBy, lines, top, height }, right) {
  const { line, leader, gap } = CHART;
  const lineOfName = (text, n) =>
    svg("tspan", { x: right + leader + 4, y: top + gap / 2 + line * n + 11 }, text);
  return svg(
    "g.point",
    svg("line.leader", { x1: x, y1: y, x2: right + leader, y2: top + height / 2 }),
    svg(beatenBy === null ? "circle" : "circle.beaten", { cx: x, cy: y, r: 10 }),
    svg("text.place", { x, y: y + 4, "text-anchor": "middle" }, place),
    svg("text.name", lines.map(lineOfName)),
  );
}
