// Draws the data of charts.py. Text from a trace reaches Plotly only through `escaped`.
"use strict";

const charts = JSON.parse(byId("charts").textContent);
const narrow = matchMedia("(max-width: 760px)");
const touch = matchMedia("(pointer: coarse)");
const dark = matchMedia("(prefers-color-scheme: dark)");
const view = { rank: charts.ranks[0], toLimit: false, figure: "activations", layer: 0 };
const memoryLine = new Timeline("memory", drawMemory);
const timeLine = charts.of_calls ? null : new Timeline("time", drawTime);

const CONFIG = { displayModeBar: false, responsive: true, showTips: false };
const PANELS = { tensors: "Tensors", process: "Process" };
// A curve that is `held` draws each peak over the whole of the step or stage that it ends.
// The later ones are drawn on top.
const CURVES = {
  reserved: { name: "Reserved", tone: "grey", held: true, width: 4 },
  peak: { name: "Tensor peak", tone: "blue", fill: true, held: true },
  live: { name: charts.of_calls ? "Between calls" : "Between steps", tone: "teal" },
  resident: { name: "Resident peak", tone: "violet", fill: true, held: true },
  resting: { name: "Resident", tone: "muted" },
  workers: { name: "Loader workers", tone: "amber", sampled: true },
};
const MARKS = {
  save: { name: "Checkpoint", tone: "violet", glyph: "■" },
  sizes: { name: "Micro-batch change", tone: "teal", glyph: "◆" },
  stall: { name: "Stall", tone: "amber", glyph: "▲" },
  failure: { name: "Failure", tone: "red", glyph: "✕" },
};
const STAGE_NAMES = new Map([["init", "Start-up"], ["eval", "Evaluation"], ["test", "Prediction"], ["checkpoint", "Checkpoint"]]);
const STAGE_TONES = new Map([["train", "blue"], ["eval", "amber"], ["test", "teal"], ["checkpoint", "violet"]]);
const PHASE_TONES = { data: "amber", forward: "blue", backward: "teal", optimizer: "violet", other: "grey" };
const CALLS_NOTE =
  "Memory is read after some of the calls, and a peak is the highest since the reading before. Calls are counted over all predictors.";
const FORWARD = charts.of_calls ? "Time" : "Forward";
const NEAR = 2; // a limit further than this above the peak would flatten the curves

const colour = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`).trim();
const faded = (tone, alpha) =>
  `rgba(${colour(tone).match(/\w\w/g).map((hex) => parseInt(hex, 16))},${alpha})`;
const stageTone = (name) => STAGE_TONES.get(name) ?? "grey";
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const count = (number) => number.toLocaleString("en");
const amount = (number, unit) =>
  (number == null ? null : `${number.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })} ${unit}`);
// Plotly reads labels as a dialect of HTML, with links and styles.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function baseLayout(height) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") };
  return {
    height,
    font,
    showlegend: false,
    dragmode: narrow.matches || touch.matches ? false : "zoom", // a swipe must scroll the page
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 0, r: 8, t: 8, b: 0 },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
  };
}

function axis(settings) {
  return { automargin: true, zeroline: false, gridcolor: colour("track"), linecolor: colour("line"), ...settings };
}

function showLegend(id, entries) {
  const unique = new Map(entries.map((entry) => [entry.name, entry]));
  byId(id).replaceChildren(...[...unique.values()].map(({ name, tone, glyph, mark = "line" }) => {
    const swatch = glyph ? element("b", glyph) : Object.assign(element("i"), { className: mark });
    swatch.style[glyph ? "color" : "background"] = colour(tone);
    return element("span", swatch, name);
  }));
}

// Memory over time

function placeName(step, stage) {
  if (!stage) return `Step ${count(step)}`;
  return (STAGE_NAMES.get(stage) ?? stage) + (step ? ` after step ${count(step)}` : "");
}

// A service's points have the number of calls so far in place of a step.
function callsName(calls, before = 0) {
  if (calls <= before) return `After call ${count(calls)}`;
  return calls === before + 1 ? `Call ${count(calls)}` : `Calls ${count(before + 1)} to ${count(calls)}`;
}

// A row for each moment at which a step, a batch of evaluation or a stage ended. It covers the time since the one before.
function setMemoryRows() {
  const { panels, spans, marks, end } = view.rank.memory;
  const curves = Object.values(panels).flatMap(({ curves, unit }) =>
    Object.keys(CURVES).filter((name) => curves[name]).map((name) => ({ ...curves[name], ...CURVES[name], unit })));
  const moments = new Map();
  for (const curve of curves.filter(({ sampled }) => !sampled)) {
    curve.x.forEach((x, i) => moments.set(x, { end: x, step: curve.step[i], stage: curve.stage[i] }));
  }
  const rows = [...moments.values()].sort((a, b) => a.end - b.end);
  const whole = [Math.min(0, ...spans.map((span) => span.start)), end];
  const readers = curves.map((curve) => {
    let i = -1;
    return (x) => {
      while (curve.x[i + 1] <= x) i++;
      return curve.sampled || curve.x[i] === x ? amount(curve.y[i], curve.unit) : null;
    };
  });
  rows.forEach((row, i) => Object.assign(row, {
    start: rows[i - 1]?.end ?? whole[0],
    name: charts.of_calls ? callsName(row.step, rows[i - 1]?.step) : placeName(row.step, row.stage),
    figures: [amount(row.end, charts.clock), ...readers.map((read) => read(row.end))],
  }));
  for (const mark of marks) {
    // A killed run's last step has no row of its own, unless its pulse was read.
    if (!(mark.end <= rows.at(-1)?.end)) {
      rows.push({ start: rows.at(-1)?.end ?? whole[0], end: mark.end, name: "Last seen", figures: [amount(mark.end, charts.clock), ...curves.map(() => null)] });
    }
    const { figures } = rows.find((row) => row.end >= mark.end);
    figures[curves.length + 1] = [figures[curves.length + 1], mark.text].filter(Boolean).join(". ");
  }
  memoryLine.setRows(["At", ...curves.map((curve) => curve.name), ...(marks.length ? ["Event"] : [])], rows, whole);
}

// Round times, each above the step that ran then.
function timeTicks([start, end], thinned) {
  const rough = (end - start) / (narrow.matches ? 3.5 : 9);
  const gap = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const tickvals = [];
  for (let n = Math.ceil(start / gap); n * gap <= end; n++) tickvals.push(Number((n * gap).toPrecision(12)));
  const ticktext = tickvals.map((x) => {
    const row = memoryLine.rows[memoryLine.rowAt(x)];
    const unit = charts.of_calls ? "call ≈" : `step ${thinned ? "≈" : ""}`;
    return `${x} ${charts.clock}` + (row?.step && x > 0 ? `<br>${unit}${count(row.step)}` : "");
  });
  return { tickvals, ticktext, tickangle: 0 };
}

function curveTrace(points, style, yaxis) {
  return {
    x: points.x, y: points.y, yaxis, name: style.name,
    mode: points.x.length === 1 ? "markers" : "lines",
    line: { color: colour(style.tone), width: style.width ?? 1.75, shape: style.held && !view.rank.memory.thinned ? "vh" : "linear" },
    marker: { color: colour(style.tone), size: 6 },
    fill: style.fill ? "tozeroy" : "none",
    fillcolor: faded(style.tone, 0.07),
  };
}

function limitTrace(panel, end, yaxis) {
  const { x, y } = panel.limit;
  return {
    x: [...x, end], y: [...y, y.at(-1)], yaxis, name: "Limit", mode: "lines",
    line: { color: colour("red"), width: 1.5, dash: "4px,3px", shape: "hv" },
  };
}

const limitIsNear = (panel) => Math.min(...panel.limit.y) <= NEAR * panel.top;

function addPanel(figure, title, panel, index, domain, end) {
  const y = `y${index + 2}`;
  for (const [name, style] of Object.entries(CURVES)) {
    if (!panel.curves[name]) continue;
    figure.data.push(curveTrace(panel.curves[name], style, y));
    figure.legend.push(style);
  }
  let top = panel.top;
  const label = { yref: "paper", xref: "paper", y: domain[1], yanchor: "bottom", showarrow: false };
  figure.layout.annotations.push({ ...label, x: 0, text: `<b>${title}</b>, ${panel.unit}`, font: { color: colour("text") } });
  if (panel.limit) {
    const inView = view.toLimit || limitIsNear(panel);
    if (inView) top = Math.max(top, Math.min(Math.max(...panel.limit.y), NEAR * Math.min(...panel.limit.y)));
    figure.data.push(limitTrace(panel, end, y));
    const text = `limit${narrow.matches ? "" : " for this process"}: ${panel.limit.text}${inView ? "" : " ↑"}`;
    figure.layout.annotations.push({ ...label, x: 1, text, font: { color: colour(inView ? "red" : "muted") } });
  }
  if (panel.highest) {
    const { x: [at], y: [size] } = panel.curves.highest;
    figure.data.push({ ...curveTrace(panel.curves.highest, { name: "Highest", tone: "blue" }, y), cliponaxis: false });
    figure.layout.annotations.push({
      x: at, y: size, yref: y, text: `<b>${panel.highest}</b>`, showarrow: false, yshift: 13,
      xanchor: at > end / 2 ? "right" : "left", font: { color: colour("blue") },
    });
  }
  figure.layout[`yaxis${index + 2}`] = axis({ domain, range: [0, top * 1.25], fixedrange: true, nticks: 5, tickformat: ",~r", ticklabelstandoff: 6 });
}

// Each stage is a box on a ribbon above the panels, and all but training cast a shadow on them.
function addStages(figure, spans, ribbon) {
  const names = [...new Set(spans.map((span) => span.name))].sort((a, b) => (b === "train") - (a === "train"));
  const length = Math.max(...spans.map((span) => span.end));
  for (const name of names) {
    const own = spans.filter((span) => span.name === name);
    const tone = stageTone(name);
    figure.data.push({
      type: "bar", orientation: "h", width: 1,
      base: own.map((span) => span.start), x: own.map((span) => span.end - span.start), y: own.map(() => 0.5),
      marker: { color: name === "train" ? faded("grey", 0.22) : faded(tone, 0.55), line: { width: 0 } },
      text: own.map((span) => (span.end - span.start > length / (narrow.matches ? 6 : 16) ? escaped(name) : "")),
      textposition: "inside", insidetextanchor: "start", textangle: 0, textfont: { size: 11, color: colour("text") },
    });
    if (name === "train") continue;
    figure.layout.shapes.push({
      type: "path", path: own.map((span) => `M${span.start},0V1H${span.end}V0Z`).join(""),
      xref: "x", yref: "paper", layer: "below", fillcolor: faded(tone, 0.07), line: { width: 0 },
    });
    if (STAGE_TONES.has(name)) figure.legend.push({ name: STAGE_NAMES.get(name), tone, mark: "box" });
  }
  figure.layout.yaxis = { range: [0, 1], visible: false, fixedrange: true, domain: [1 - ribbon, 1] };
}

// A glyph on the ribbon and, but for saves, which have a box there, a line or a band down the panels.
function addMarks(figure, marks) {
  for (const [kind, style] of Object.entries(MARKS)) {
    const own = marks.filter((mark) => mark.kind === kind);
    if (!own.length) continue;
    figure.legend.push(style);
    figure.data.push({
      name: style.name, x: own.map((mark) => (mark.start + mark.end) / 2), y: own.map(() => 0.5), cliponaxis: false,
      mode: "text", text: style.glyph, textfont: { color: colour(style.tone), size: 13 },
    });
    if (kind === "save") continue;
    figure.layout.shapes.push({
      type: "path", path: own.map((mark) => `M${mark.start},0V1H${mark.end}V0Z`).join(""), xref: "x", yref: "paper",
      layer: "below", fillcolor: faded(style.tone, 0.15), line: { width: 1, color: faded(style.tone, 0.6) },
    });
  }
}

function drawMemory() {
  const { panels, spans, marks, end, thinned } = view.rank.memory;
  const shown = Object.entries(panels);
  const height = 60 + 160 * Math.max(shown.length, 1);
  const ribbon = 20 / height;
  const figure = { data: [], legend: [], layout: { ...baseLayout(height), barmode: "overlay", annotations: [], shapes: [] } };
  const share = (1 - ribbon) / shown.length;
  shown.forEach(([name, panel], index) => {
    const top = 1 - ribbon - index * share;
    addPanel(figure, PANELS[name], panel, index, [Math.max(top - share, 0), top - 34 / height], end);
  });
  addStages(figure, charts.of_calls ? [] : spans, ribbon); // a service has but one
  addMarks(figure, marks);
  const { range } = memoryLine;
  figure.layout.xaxis = axis({
    anchor: `y${shown.length + 1}`, range, ...timeTicks(range, thinned), showgrid: false, showline: true, ticklabelstandoff: 4,
  });
  memoryLine.draw(figure.data, figure.layout, CONFIG);
  showLegend("memory-legend", figure.legend);
  byId("to-limit").hidden = !shown.some(([, panel]) => panel.limit && !limitIsNear(panel));
  const note = thinned ? "This run is thinned: each stretch of time shows its highest and lowest point." : "";
  byId("memory-note").textContent = charts.of_calls ? CALLS_NOTE : note;
}

// Time of each step

function timeSeries(time) {
  const phases = Object.entries(PHASE_TONES).map(([phase, tone]) => ({ name: capital(phase), y: time.phases[phase], tone, mark: "box" }));
  const untimed = { name: "Not timed by phase", y: time.untimed, tone: "layer-2", mark: "box" };
  const slowest = { name: "Slowest step", y: time.all_shown ? [] : time.slowest, tone: "muted", mark: "line" };
  return [...phases, untimed, slowest].filter(({ y }) => y.some((value) => value !== null));
}

function setTimeRows() {
  const { time } = view.rank;
  if (!time) return;
  const series = timeSeries(time);
  const rows = time.first.map((first, i) => ({
    start: first - 0.5,
    end: time.last[i] + 0.5,
    name: first === time.last[i] ? `Step ${count(first)}` : `Mean of steps ${count(first)} to ${count(time.last[i])}`,
    figures: series.map(({ y }) => amount(y[i], time.unit)),
  }));
  timeLine.setRows(series.map(({ name }) => name), rows, [rows[0].start, rows.at(-1).end]);
}

function drawTime() {
  const { time, rank } = view.rank;
  byId("steps").hidden = !time;
  if (!time) return;
  byId("steps-rank").textContent = charts.ranks.length > 1 ? `rank ${rank}` : "";
  const { rows, range } = timeLine;
  const x = rows.map((row) => (row.start + row.end) / 2);
  const width = rows.map((row) => (row.end - row.start) * (rows.length > 100 ? 1 : 0.8));
  const series = timeSeries(time);
  const data = series.map(({ name, y, tone, mark }) => (mark === "box"
    ? { type: "bar", name, x, y, width, marker: { color: colour(tone), line: { width: 0 } } }
    : { mode: "lines", name, x, y, line: { color: colour(tone), width: 1 } }));
  const layout = {
    ...baseLayout(220),
    barmode: "stack",
    xaxis: axis({
      title: { text: "step", standoff: 6 }, range, tickformat: ",d", dtick: range[1] - range[0] < 12 ? 1 : undefined,
      showline: true, showgrid: false,
    }),
    yaxis: axis({ ticksuffix: ` ${time.unit}`, tickformat: ",~r", nticks: 5, rangemode: "tozero", fixedrange: true, ticklabelstandoff: 6 }),
  };
  timeLine.draw(data, layout, CONFIG);
  showLegend("time-legend", series);
  byId("time-note").textContent = time.untimed.some((value) => value !== null)
    ? "Some steps have only their whole time: timing their phases would have made the host wait for the device, or the run ended first."
    : "";
}

// Layers

const times = (node) => (node.count > 1 ? ` ×${node.count}` : "");

function layerButton(index, label) {
  return Object.assign(element("button", label), { onclick: () => openLayer(index) });
}

function openLayer(index) {
  view.layer = index;
  drawLayers();
  byId("layer-path").lastElementChild.focus({ preventScroll: true });
}

// Plotly's own path loses its labels on a narrow screen, and no key reaches it.
function showLayerPath(nodes) {
  const path = [];
  for (let index = view.layer; index !== null; index = nodes[index].parent) {
    path.unshift(layerButton(index, nodes[index].label + times(nodes[index])));
  }
  path.at(-1).setAttribute("aria-current", "true");
  byId("layer-path").replaceChildren(...path);
}

function layerTable() {
  return {
    columns: ["Layer", "Type", "Activations", "Parameters", FORWARD],
    rows: charts.layers.map((node, index) =>
      [layerButton(index, node.name + times(node)), node.type, node.activations[1], node.parameters[1], node.time[1]]),
  };
}

function drawLayers() {
  const nodes = charts.layers;
  if (!nodes.length) return;
  // Shared weights make sublayers add up to more than their parent, which Plotly refuses as "total" values.
  const own = nodes.map((node) => node[view.figure][0]);
  const depths = [];
  for (const node of nodes) {
    if (node.parent !== null) own[node.parent] -= node[view.figure][0];
    depths.push(node.parent === null ? 0 : depths[node.parent] + 1);
  }
  const rows = Math.min(depths.reduce((a, b) => Math.max(a, b)) + 1, 8);
  const trace = {
    type: "icicle",
    ids: nodes.map((_, index) => `n${index}`),
    parents: nodes.map((node) => (node.parent === null ? "" : `n${node.parent}`)),
    labels: nodes.map((node) => escaped(node.label) + times(node)),
    values: own.map((value) => Math.max(value, 0)),
    branchvalues: "remainder",
    level: `n${view.layer}`,
    maxdepth: rows,
    tiling: { orientation: "v" },
    text: nodes.map((node) => node[view.figure][1]),
    textinfo: "label+text",
    textposition: "middle center",
    textfont: { color: colour("text"), size: 12 },
    hovertext: nodes.map((node) =>
      `<b>${escaped(node.name)}</b><br>${escaped(node.type)}${times(node)}<br>Activations: ${node.activations[1]}` +
      `<br>Parameters: ${node.parameters[1]}<br>${FORWARD}: ${node.time[1]}` +
      (node.backward ? `<br>All tensors in its backward: ${node.backward}` : "")),
    hovertemplate: "%{hovertext}<extra></extra>",
    marker: { colors: depths.map((depth) => colour(`layer-${Math.min(depth, 4)}`)), line: { width: 2, color: colour("card") } },
    root: { color: colour("layer-0") },
    leaf: { opacity: 1 },
    pathbar: { visible: false },
  };
  const layout = { ...baseLayout(8 + 46 * rows), margin: { l: 0, r: 0, t: 8, b: 0 }, uniformtext: { minsize: 9, mode: "hide" } };
  Plotly.newPlot("layer-chart", [trace], layout, CONFIG);
  byId("layer-chart").on("plotly_icicleclick", ({ nextLevel }) => {
    if (nextLevel) setTimeout(() => openLayer(Number(nextLevel.slice(1))));
    return false;
  });
  showLayerPath(nodes);
}

function showRank(rank) {
  view.rank = rank;
  for (const part of document.querySelectorAll("[data-rank]")) part.hidden = Number(part.dataset.rank) !== rank.rank;
  setMemoryRows();
  setTimeRows();
  drawAll();
}

function drawAll() {
  drawMemory();
  if (timeLine) drawTime();
  drawLayers();
}

byId("to-limit").onclick = ({ target }) => {
  view.toLimit = !view.toLimit;
  target.setAttribute("aria-pressed", view.toLimit);
  drawMemory();
};
byId("rank")?.addEventListener("change", ({ target }) => showRank(charts.ranks[target.selectedIndex]));
for (const button of document.querySelectorAll("#layer-figure button")) {
  button.onclick = () => {
    view.figure = button.value;
    for (const other of button.parentElement.children) other.setAttribute("aria-pressed", other === button);
    drawLayers();
  };
}
if (charts.layers.length) lazyTable("layer-figures", layerTable);
narrow.onchange = touch.onchange = dark.onchange = drawAll;
showRank(charts.ranks[0]);
