"use strict";

const rows = JSON.parse(document.getElementById("rows").textContent);
const main = document.querySelector("main");
// Okabe and Ito's, which colour-blind readers can tell apart.
const colours = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c"];

// Names and replies only ever become text nodes.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const distinct = (values) => [...new Set(values)];
const ascending = (values) => distinct(values).sort((left, right) => left - right);
const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });

const runs = [...Map.groupBy(rows, (row) => row.run_id).values()];
const namesTaken = new Map();
const names = new Map();
for (const [first] of runs) {
  const key = `${first.command} ${first.run}`;
  namesTaken.set(key, (namesTaken.get(key) ?? 0) + 1);
  names.set(first.run_id, namesTaken.get(key) > 1 ? `${first.run} (${namesTaken.get(key)})` : first.run);
}
const nameOf = (row) => names.get(row.run_id);

function table(headings, lines, className = "") {
  const head = html("thead", {}, html("tr", {}, headings.map((text) => html("th", { scope: "col" }, text))));
  const body = lines.map(([title, ...cells]) => html("tr", {}, html("th", { scope: "row" }, title), cells));
  return html("div", { class: "scroll" }, html("table", { class: className }, head, html("tbody", {}, body)));
}

function resultCell(row) {
  if (!row) return html("td", {});
  const bad = row.error !== undefined || row.outcome === "worse";
  const extras = [
    row.round_ms && `${number(row.round_ms)} ms a round`,
    row.roofline_share && `${Math.round(100 * row.roofline_share)}% of the roofline`,
    row.shown.details,
  ];
  const small = [row.shown.range, extras.filter(Boolean).join("; ")].filter(Boolean);
  const className = bad ? "bad" : row.outcome === "better" ? "good" : "";
  return html("td", { class: className }, row.shown.result, small.map((text) => html("small", {}, text)));
}

function sideBySide(chosen) {
  const summaries = chosen.map((run) => run.filter((row) => row.item === undefined));
  const tests = distinct(summaries.flat().map((row) => row.test));
  const line = (test) => [test, ...summaries.map((run) => resultCell(run.findLast((row) => row.test === test)))];
  return table(["Test", ...chosen.map(([first]) => nameOf(first))], tests.map(line));
}

function ticks(greatest, whole) {
  const magnitude = 10 ** Math.floor(Math.log10((greatest || 1) / 5));
  const fitting = [1, 2, 5, 10].map((factor) => factor * magnitude).find((size) => greatest / size <= 6);
  const step = whole ? Math.max(fitting, 1) : fitting;
  return Array.from({ length: Math.max(Math.ceil(greatest / step), 1) + 1 }, (_, index) => index * step);
}

// A line for each set of rows that differ only in `field`, whose word in a test's name is `word`. Null without one.
function chart({ title, chosen, field, word, xLabel, yField = "value", yLabel }) {
  const usable = chosen.filter((row) => Number.isFinite(row[field]) && Number.isFinite(row[yField]));
  const lines = [...Map.groupBy(usable, (row) => `${nameOf(row)}: ${row.test.replace(word, "$1")}`)].filter(
    ([, points]) => distinct(points.map((row) => row[field])).length > 1,
  );
  if (lines.length === 0) return null;
  const all = lines.flatMap(([, points]) => points);
  const spread = yField === "value";
  const xTicks = ticks(Math.max(...all.map((row) => row[field])), true);
  const yTicks = ticks(Math.max(...all.map((row) => (spread ? row.high : row[yField]))), false);
  const [left, right, top, bottom] = [56, 456, 24, 240];
  const x = (value) => left + ((right - left) * value) / xTicks.at(-1);
  const y = (value) => bottom - ((bottom - top) * value) / yTicks.at(-1);

  const plot = svg("svg", { viewBox: "0 0 480 284", role: "img", "aria-label": title });
  for (const tick of yTicks) {
    plot.append(svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }));
    plot.append(svg("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, number(tick)));
  }
  for (const tick of xTicks) plot.append(svg("text", { x: x(tick), y: bottom + 18, "text-anchor": "middle" }, number(tick)));
  plot.append(svg("text", { x: (left + right) / 2, y: bottom + 38, "text-anchor": "middle" }, xLabel));
  plot.append(svg("text", { x: 0, y: 12 }, yLabel));

  // A run has one colour in every chart. Its further lines take those that come after all the runs'.
  const benchRuns = distinct(rows.filter((row) => row.command === "bench").map((row) => row.run_id));
  const drawn = new Set();
  let spare = benchRuns.length;
  const legend = lines.map(([label, points]) => {
    const run = points[0].run_id;
    const index = drawn.has(run) ? spare++ : benchRuns.indexOf(run);
    drawn.add(run);
    const colour = colours[index % colours.length];
    points.sort((first, second) => first[field] - second[field]);
    const path = points.map((row) => `${x(row[field])},${y(row[yField])}`).join(" ");
    const dashes = index < colours.length ? "none" : "5 4";
    plot.append(svg("polyline", { points: path, fill: "none", stroke: colour, "stroke-width": 2, "stroke-dasharray": dashes }));
    for (const row of points) {
      const across = x(row[field]);
      if (spread) plot.append(svg("line", { x1: across, x2: across, y1: y(row.low), y2: y(row.high), stroke: colour }));
      const tip = svg("title", {}, `${row.test}: ${number(row[yField])} ${yLabel}`);
      plot.append(svg("circle", { cx: across, cy: y(row[yField]), r: 3.5, fill: colour }, tip));
    }
    return html("div", { class: "legend" }, html("span", { class: "swatch", style: `background:${colour}` }), label);
  });
  return html("figure", {}, html("figcaption", {}, title), plot, legend);
}

function speedCharts() {
  const kind = (name) => rows.filter((row) => row.kind === name);
  const context = { field: "n_depth", word: /() @ d\d+/, xLabel: "tokens of context", yLabel: "tok/s" };
  const decoding = { chosen: kind("decode"), yLabel: "tok/s" };
  const drafts = { ...decoding, field: "draft_depth", word: /() mtp\d+/, xLabel: "drafted tokens" };
  const rounds = { yField: "round_ms", yLabel: "ms a round" };
  const charts = [
    { ...context, title: "Decoding against context", chosen: kind("decode") },
    { ...context, title: "Prefill against context", chosen: kind("prefill") },
    { ...context, title: "A cached turn's first token against context", chosen: kind("turn"), yLabel: "ms" },
    { title: "Prefill against prompt size", chosen: kind("prefill"), field: "n_prompt", word: /^(pp)\d+/, xLabel: "prompt tokens", yLabel: "tok/s" },
    { ...decoding, title: "All streams together", field: "n_streams", word: /() x\d+/, xLabel: "streams" },
    { ...drafts, title: "The draft curve" },
    { ...drafts, ...rounds, title: "Round time against draft depth" },
    { ...decoding, ...rounds, title: "Verification cost against rows", field: "tree_rows", word: /() rows\d+/, xLabel: "rows" },
  ];
  return html("div", { class: "charts" }, charts.map(chart));
}

function needleMap(run) {
  const needles = run.filter((row) => row.item !== undefined && row.test === "needles");
  if (needles.length === 0) return null;
  const lengths = ascending(needles.map((row) => row.length));
  const cell = (length, depth) => {
    const row = needles.find((needle) => needle.length === length && needle.depth === depth);
    if (!row) return html("td", {});
    const [className, text] = { passed: ["good", "found"], wrong: ["bad", "missed"] }[row.outcome] ?? ["unsure", row.outcome ?? "refused"];
    return html("td", { class: className, title: row.error ?? row.reply }, text);
  };
  const lines = ascending(needles.map((row) => row.depth)).map((depth) => [`${depth}%`, ...lengths.map((length) => cell(length, depth))]);
  const map = table(["Depth", ...lengths.map((length) => `${length.toLocaleString("en")} tokens`)], lines, "needles");
  return html("figure", {}, html("figcaption", {}, `Needles: ${nameOf(run[0])}`), map);
}

function section(command, title, explanation, figures) {
  const chosen = runs.filter(([first]) => first.command === command);
  if (chosen.length === 0) return;
  const described = chosen.filter(([first]) => first.shown.run);
  const settings = ([first]) => html("p", {}, `${nameOf(first)} `, html("small", {}, `${first.shown.run}; ${first.test_time}`));
  fill(main, {}, [html("h2", {}, title), html("p", { class: "faint" }, explanation), figures(chosen), sideBySide(chosen)]);
  if (described.length > 0) fill(main, {}, [html("h3", {}, "Settings in effect"), described.map(settings)]);
}

section("compare", "Comparisons", "The first run less the second, on the same trials, with a 95% interval.", () => null);
section("bench", "Speed", "Timed by a client of the HTTP server: the median, and the range of the repetitions.", speedCharts);
section("eval", "Quality", "Each result with its 95% interval.", (chosen) => html("div", { class: "charts" }, chosen.map(needleMap)));
if (rows.length === 0) main.append(html("p", {}, "There are no results yet."));
