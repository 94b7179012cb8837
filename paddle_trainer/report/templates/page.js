// Draws the data of charts.py. Text from a trace arrives escaped for Plotly, and goes nowhere else.
"use strict";

const byId = (id) => document.getElementById(id);
const charts = JSON.parse(byId("charts").textContent);
const narrow = matchMedia("(max-width: 760px)");
const dark = matchMedia("(prefers-color-scheme: dark)");
const view = { rank: charts.ranks[0], toLimit: false, figure: "activations" };

const CONFIG = { displayModeBar: false, responsive: true, showTips: false, doubleClick: "reset" };
const PANELS = { tensors: "Tensors", process: "Process" };
// A curve that is `held` draws each peak over the whole of the step or stage that it ends.
const CURVES = {
  peak: { name: "Tensor peak", tone: "blue", fill: true, held: true },
  live: { name: "Between steps", tone: "teal" },
  reserved: { name: "Reserved", tone: "grey", held: true },
  resident: { name: "Resident peak", tone: "violet", fill: true, held: true },
  workers: { name: "Loader workers", tone: "amber" },
};
const STAGE_TONES = new Map([["train", "blue"], ["eval", "amber"], ["test", "teal"], ["checkpoint", "violet"]]);
const PHASE_TONES = { data: "amber", forward: "blue", backward: "teal", optimizer: "violet", other: "grey" };
const NEAR = 2; // a limit further than this above the peak would flatten the curves

const colour = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`).trim();
const faded = (tone, alpha) =>
  `rgba(${colour(tone).match(/\w\w/g).map((hex) => parseInt(hex, 16))},${alpha})`;
const stageTone = (name) => STAGE_TONES.get(name) ?? "grey";

function baseLayout(height) {
  const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") };
  return {
    height,
    font,
    showlegend: false,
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
  byId(id).replaceChildren(...[...unique.values()].map(({ name, tone, mark = "line" }) => {
    const item = document.createElement("span");
    const swatch = item.appendChild(document.createElement("i"));
    swatch.className = mark;
    swatch.style.background = colour(tone);
    item.append(name);
    return item;
  }));
}

// Memory over time

function curveTrace(points, style, panel, yaxis) {
  return {
    x: points.x, y: points.y, customdata: points.step, yaxis, name: style.name,
    mode: points.x.length === 1 ? "markers" : "lines",
    line: { color: colour(style.tone), width: 1.75, shape: style.held && !view.rank.memory.thinned ? "vh" : "linear" },
    marker: { color: colour(style.tone), size: 6 },
    fill: style.fill ? "tozeroy" : "none",
    fillcolor: faded(style.tone, 0.07),
    hovertemplate: `${style.name}: <b>%{y:,.2f} ${panel.unit}</b><br>step %{customdata:,}<extra></extra>`,
  };
}

function limitTrace(panel, end, yaxis) {
  const { x, y } = panel.limit;
  return {
    x: [...x, end], y: [...y, y.at(-1)], yaxis, name: "Limit", mode: "lines",
    line: { color: colour("red"), width: 1.5, dash: "4px,3px", shape: "hv" },
    hovertemplate: `Limit, less what others hold: <b>%{y:,.2f} ${panel.unit}</b><extra></extra>`,
  };
}

const limitIsNear = (panel) => Math.min(...panel.limit.y) <= NEAR * panel.top;

function addPanel(figure, title, panel, index, domain, end) {
  const y = `y${index + 2}`;
  for (const [name, style] of Object.entries(CURVES)) {
    if (!panel.curves[name]) continue;
    figure.data.push(curveTrace(panel.curves[name], style, panel, y));
    figure.legend.push(style);
  }
  let top = panel.top;
  const label = { yref: "paper", xref: "paper", y: domain[1], yanchor: "bottom", showarrow: false };
  figure.layout.annotations.push({ ...label, x: 0, text: `<b>${title}</b>, ${panel.unit}`, font: { color: colour("text") } });
  if (panel.limit) {
    const inView = view.toLimit || limitIsNear(panel);
    if (inView) top = Math.max(top, Math.min(Math.max(...panel.limit.y), NEAR * Math.min(...panel.limit.y)));
    figure.data.push(limitTrace(panel, end, y));
    const text = `limit for this process: ${panel.limit.text}${inView ? "" : " ↑"}`;
    figure.layout.annotations.push({ ...label, x: 1, text, font: { color: colour(inView ? "red" : "muted") } });
  }
  if (panel.highest) {
    const { x: [at], y: [size] } = panel.curves.highest;
    figure.data.push({ ...curveTrace(panel.curves.highest, { name: "Highest", tone: "blue" }, panel, y), cliponaxis: false });
    figure.layout.annotations.push({
      x: at, y: size, yref: y, text: `<b>${panel.highest}</b>`, showarrow: false, yshift: 13,
      xanchor: at > end / 2 ? "right" : "left", font: { color: colour("blue") },
    });
  }
  figure.layout[`yaxis${index + 2}`] = axis({ domain, range: [0, top * 1.18], nticks: 5, tickformat: ",~r", ticklabelstandoff: 6 });
}

// Each stage is a box on a ribbon above the panels, and all but training cast a shadow on them.
function addStages(figure, spans, ribbon) {
  const names = [...new Set(spans.map((span) => span.name))].sort((a, b) => (b === "train") - (a === "train"));
  const length = Math.max(...spans.map((span) => span.end));
  for (const name of names) {
    const own = spans.filter((span) => span.name === name);
    const tone = stageTone(name);
    figure.data.push({
      type: "bar", orientation: "h", name, width: 1,
      base: own.map((span) => span.start), x: own.map((span) => span.end - span.start), y: own.map(() => 0.5),
      marker: { color: name === "train" ? faded("grey", 0.22) : faded(tone, 0.55), line: { width: 0 } },
      text: own.map((span) => (span.end - span.start > length / (narrow.matches ? 6 : 16) ? name : "")),
      textposition: "inside", insidetextanchor: "start", textangle: 0, textfont: { size: 11, color: colour("text") },
      hovertext: own.map((span) => `${name}: ${span.length}`), hoverinfo: "text",
    });
    if (name === "train") continue;
    figure.layout.shapes.push({
      type: "path", path: own.map((span) => `M${span.start},0V1H${span.end}V0Z`).join(""),
      xref: "x", yref: "paper", layer: "below", fillcolor: faded(tone, 0.07), line: { width: 0 },
    });
    if (STAGE_TONES.has(name)) figure.legend.push({ name: name[0].toUpperCase() + name.slice(1), tone, mark: "box" });
  }
  figure.layout.yaxis = { range: [0, 1], visible: false, fixedrange: true, domain: [1 - ribbon, 1] };
}

function drawMemory() {
  const { panels, spans, clock, end, thinned } = view.rank.memory;
  const shown = Object.entries(panels);
  const height = 60 + 160 * Math.max(shown.length, 1);
  const ribbon = 20 / height;
  const figure = { data: [], legend: [], layout: { ...baseLayout(height), barmode: "overlay", annotations: [], shapes: [] } };
  const share = (1 - ribbon) / shown.length;
  shown.forEach(([name, panel], index) => {
    const top = 1 - ribbon - index * share;
    addPanel(figure, PANELS[name], panel, index, [Math.max(top - share, 0), top - 34 / height], end);
  });
  addStages(figure, spans, ribbon);
  const start = Math.min(0, ...spans.map((span) => span.start));
  figure.layout.xaxis = axis({
    anchor: `y${shown.length + 1}`, range: [start, end], ticksuffix: ` ${clock}`, showgrid: false, showline: true,
    ticklabelstandoff: 4,
  });
  Plotly.newPlot("memory-chart", figure.data, figure.layout, CONFIG);
  showLegend("memory-legend", figure.legend);
  byId("to-limit").hidden = !shown.some(([, panel]) => panel.limit && !limitIsNear(panel));
  byId("memory-note").textContent = "Drag to zoom." +
    (thinned ? " This run is thinned: each stretch of time shows its highest and lowest point." : "");
}

// Time of each step

function drawTime() {
  const time = view.rank.time;
  byId("steps").hidden = !time;
  if (!time) return;
  byId("steps-rank").textContent = charts.ranks.length > 1 ? `rank ${view.rank.rank}` : "";
  const x = time.first.map((first, i) => (first + time.last[i]) / 2);
  const steps = time.first.map((first, i) =>
    first === time.last[i] ? `step ${first.toLocaleString("en")}` :
      `steps ${first.toLocaleString("en")} to ${time.last[i].toLocaleString("en")}`);
  const hover = (name) => `${name}: <b>%{y:,.2f} ${time.unit}</b><br>%{customdata}<extra></extra>`;
  const gap = x.length > 100 ? 0 : 0.2;
  const legend = Object.entries(PHASE_TONES).map(([phase, tone]) =>
    ({ phase, name: phase[0].toUpperCase() + phase.slice(1), tone, mark: "box" }));
  const data = legend.map(({ phase, name, tone }) => ({
    type: "bar", x, y: time.phases[phase], customdata: steps, name, hovertemplate: hover(name),
    width: time.first.map((first, i) => (time.last[i] - first + 1) * (1 - gap)),
    marker: { color: colour(tone), line: { width: 0 } },
  }));
  if (!time.all_shown) {
    const name = "Slowest step";
    legend.push({ name, tone: "muted" });
    data.push({
      x, y: time.slowest, customdata: steps, name, hovertemplate: hover(name),
      mode: "lines", line: { color: colour("muted"), width: 1 },
    });
  }
  const layout = {
    ...baseLayout(220),
    barmode: "stack",
    xaxis: axis({ title: { text: "step", standoff: 6 }, tickformat: ",d", dtick: x.length < 12 ? 1 : undefined, showline: true, showgrid: false }),
    yaxis: axis({ ticksuffix: ` ${time.unit}`, tickformat: ",~r", nticks: 5, rangemode: "tozero", ticklabelstandoff: 6 }),
  };
  Plotly.newPlot("time-chart", data, layout, CONFIG);
  showLegend("time-legend", legend);
}

// Layers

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
  const times = (node) => (node.count > 1 ? ` ×${node.count}` : "");
  const trace = {
    type: "icicle",
    ids: nodes.map((_, index) => `n${index}`),
    parents: nodes.map((node) => (node.parent === null ? "" : `n${node.parent}`)),
    labels: nodes.map((node) => node.label + times(node)),
    values: own.map((value) => Math.max(value, 0)),
    branchvalues: "remainder",
    level: byId("layer-chart").data?.[0].level,
    maxdepth: rows,
    tiling: { orientation: "v" },
    text: nodes.map((node) => node[view.figure][1]),
    textinfo: "label+text",
    textposition: "middle center",
    textfont: { color: colour("text"), size: 12 },
    hovertext: nodes.map((node) =>
      `<b>${node.name}</b><br>${node.type}${times(node)}<br>Activations: ${node.activations[1]}` +
      `<br>Parameters: ${node.parameters[1]}<br>Forward: ${node.time[1]}` +
      (node.backward ? `<br>All tensors in its backward: ${node.backward}` : "")),
    hovertemplate: "%{hovertext}<extra></extra>",
    marker: { colors: depths.map((depth) => colour(`layer-${Math.min(depth, 4)}`)), line: { width: 2, color: colour("card") } },
    root: { color: colour("layer-0") },
    leaf: { opacity: 1 },
    pathbar: { visible: true, thickness: 24, textfont: { color: colour("text"), size: 12 } },
  };
  const layout = { ...baseLayout(28 + 46 * rows), margin: { l: 0, r: 0, t: 28, b: 0 }, uniformtext: { minsize: 9, mode: "hide" } };
  Plotly.newPlot("layer-chart", [trace], layout, CONFIG);
}

function drawAll() {
  drawMemory();
  drawTime();
  drawLayers();
}

byId("memory-reset").onclick = drawMemory;
byId("time-reset").onclick = drawTime;
byId("to-limit").onclick = ({ target }) => {
  view.toLimit = !view.toLimit;
  target.setAttribute("aria-pressed", view.toLimit);
  drawMemory();
};
byId("rank")?.addEventListener("change", ({ target }) => {
  view.rank = charts.ranks[target.selectedIndex];
  drawMemory();
  drawTime();
});
for (const button of document.querySelectorAll("#layer-figure button")) {
  button.onclick = () => {
    view.figure = button.value;
    for (const other of button.parentElement.children) other.setAttribute("aria-pressed", other === button);
    drawLayers();
  };
}
narrow.onchange = dark.onchange = drawAll;
drawAll();
