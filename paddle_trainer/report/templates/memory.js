// Memory over time.
"use strict";

const NEAR = 2; // a limit further than this above the peak would flatten the curves
const LANE = 20; // pixels, for the marks and for the stages
const STAGE_TONES = new Map([["eval", "amber"], ["test", "teal"], ["checkpoint", "violet"]]);

// A curve that is `held` draws each peak over the whole of the step or stage that it ends.
// The later ones are drawn on top.
const curveStyles = () => ({
  reserved: { name: tr("Reserved"), tone: "grey", held: true, width: 4 },
  peak: { name: tr("Tensor peak"), tone: "blue", fill: true, held: true },
  live: { name: charts.of_calls ? tr("Between calls") : tr("Between steps"), tone: "teal" },
  resident: { name: tr("Resident peak"), tone: "violet", fill: true, held: true },
  resting: { name: tr("Resident"), tone: "muted" },
  workers: { name: tr("Loader workers"), tone: "amber", sampled: true },
});

// Where labels would collide, the earlier kind keeps its own.
const markStyles = () => ({
  failure: { name: tr("Failure"), tone: "red", glyph: "✕" },
  stall: { name: tr("Stall"), tone: "amber", glyph: "▲" },
  sizes: { name: tr("Micro-batch change"), tone: "teal", glyph: "◆" },
  save: { name: tr("Checkpoint saved"), tone: "violet", glyph: "▼" },
});

function stageName(stage) {
  const names = [
    ["init", tr("Start-up")], ["train", tr("Training")], ["eval", tr("Evaluation")], ["test", tr("Prediction")],
    ["checkpoint", tr("Saving")],
  ];
  return new Map(names).get(stage) ?? stage;
}

function placeName(step, stage) {
  if (!stage) return step ? tr("Step {step:,}", { step }) : tr("Before the first step");
  if (stage === "after") return tr("After step {step:,}", { step });
  if (stage === "end") return tr("End of training");
  return step ? tr("{stage} after step {step:,}", { stage: stageName(stage), step }) : stageName(stage);
}

// A service's points have the number of calls so far in place of a step.
function callsName(calls, before = 0) {
  if (calls <= before) return tr("After call {call:,}", { call: calls });
  if (calls === before + 1) return tr("Call {call:,}", { call: calls });
  return tr("Calls {first:,} to {last:,}", { first: before + 1, last: calls });
}

// The moments at which a step, a batch of evaluation or a stage ended, each with its curves' values.
function momentsOf(curves) {
  const moments = new Map();
  curves.forEach((curve, column) => curve.sampled || curve.x.forEach((end, i) => {
    if (!moments.has(end)) moments.set(end, { end, step: curve.step[i], stage: curve.stage[i], values: [] });
    moments.get(end).values[column] = curve.y[i];
  }));
  const ordered = [...moments.values()].sort((a, b) => a.end - b.end);
  curves.forEach((curve, column) => {
    let i = -1;
    for (const moment of curve.sampled ? ordered : []) {
      while (curve.x[i + 1] <= moment.end) i++;
      moment.values[column] = curve.y[i];
    }
  });
  return charts.of_calls ? ordered : withEachStepOnce(ordered, curves);
}

// A step that failed, or was killed, has been read more than once.
function withEachStepOnce(moments, curves) {
  const kept = [];
  for (const moment of moments) {
    const before = kept.at(-1);
    if (before?.step === moment.step && before.stage === moment.stage && [undefined, "after"].includes(moment.stage)) {
      kept.pop();
      before.values.forEach((value, i) => {
        if (moment.values[i] === undefined || (curves[i].held && value > moment.values[i])) moment.values[i] = value;
      });
    }
    kept.push(moment);
  }
  return kept;
}

// A row covers the time since the one before.
function describeMemory() {
  const { panels, spans, marks, end } = view.rank.memory;
  const curves = Object.values(panels).flatMap((panel) => Object.entries(curveStyles())
    .filter(([name]) => panel.curves[name])
    .map(([name, style]) => ({ ...panel.curves[name], ...style, unit: panel.unit })));
  const whole = [Math.min(0, ...spans.map((span) => span.start)), end];
  if (!(whole[1] > whole[0])) whole[1] = whole[0] + 1;
  const rows = [];
  const addRow = (key, name, at, values) => rows.push({
    key, name, start: rows.at(-1)?.end ?? whole[0], end: at,
    figures: [amount(at, charts.clock), ...curves.map((curve, i) => amount(values[i], curve.unit))],
  });
  for (const { end: at, step, stage, values } of momentsOf(curves)) {
    addRow(`${stage} ${step}`, charts.of_calls ? callsName(step, rows.at(-1)?.step) : placeName(step, stage), at, values);
    rows.at(-1).step = step;
  }
  const placed = marks.map((mark) => {
    // A killed run's last step has no row of its own, unless its pulse was read.
    if (!(mark.end <= rows.at(-1)?.end)) addRow("last", tr("Last seen"), mark.end, []);
    const row = rows.findIndex(({ end: at }) => at >= mark.end);
    const { figures } = rows[row];
    const [earlier, text] = [figures[curves.length + 1], mark.text[view.language]];
    figures[curves.length + 1] = earlier ? tr("{first}. {second}", { first: earlier, second: text }) : text;
    return { x: (mark.start + mark.end) / 2, row };
  });
  const columns = [tr("At"), ...curves.map((curve) => curve.name), ...(marks.length ? [tr("Event")] : [])];
  if (marks.length) for (const row of rows) row.figures[curves.length + 1] ??= null;
  return { heading: tr("When"), columns, rows, whole, marks: placed, marksHeight: 8 + 2 * LANE, wordy: [curves.length + 2] };
}

// Round times, each above the step that ran then.
function timeTicks(timeline) {
  const [start, end] = timeline.range;
  const rough = (end - start) / (narrow.matches ? 3.5 : 9);
  const gap = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(rough))).find((each) => each >= rough);
  const tickvals = [];
  for (let n = Math.ceil(start / gap); n * gap <= end; n++) tickvals.push(Number((n * gap).toPrecision(12)));
  const ticktext = tickvals.map((x) => {
    const step = x > 0 && timeline.rows[timeline.rowAt(x)]?.step;
    return `${x} ${charts.clock}` + (step ? `<br>${tickName(step)}` : "");
  });
  return { tickvals, ticktext, tickangle: 0 };
}

function tickName(step) {
  if (charts.of_calls) return tr("call ≈{call:,}", { call: step });
  return view.rank.memory.thinned ? tr("step ≈{step:,}", { step }) : tr("step {step:,}", { step });
}

const isHeld = (style) => style.held && !view.rank.memory.thinned;

function curveTrace(points, style, yaxis) {
  return {
    x: points.x, y: points.y, yaxis, name: style.name,
    mode: points.x.length === 1 ? "markers" : "lines",
    line: { color: colour(style.tone), width: style.width ?? 1.75, shape: isHeld(style) ? "vh" : "linear" },
    marker: { color: colour(style.tone), size: 6 },
    fill: style.fill ? "tozeroy" : "none",
    fillcolor: faded(style.tone, 0.07),
  };
}

// The heights of a curve as it is drawn between two times, with those at the edges.
function heightsIn({ x, y }, style, [start, end]) {
  const slack = (end - start) * 1e-4; // a neighbour that only touches an edge is out of view
  const heights = y.filter((_, i) => x[i] > start + slack && x[i] <= end);
  for (const edge of [start + slack, end - slack]) {
    const next = x.findIndex((at) => at >= edge);
    if (next < 1) continue;
    const share = isHeld(style) ? 1 : (edge - x[next - 1]) / (x[next] - x[next - 1]);
    heights.push(y[next - 1] + share * (y[next] - y[next - 1]));
  }
  return heights;
}

const limitIsNear = (panel) => Math.min(...panel.limit.y) <= NEAR * panel.top;
const limitHeight = ({ limit }) => Math.min(Math.max(...limit.y), NEAR * Math.min(...limit.y));

// The whole run is drawn from zero. A zoom fits the axis to what is in view, so that a small change shows.
function heightRange(panel, styles, zoom) {
  const heights = zoom ? styles.flatMap(([name, style]) => heightsIn(panel.curves[name], style, zoom)) : [];
  const isFitted = heights.length > 0;
  if (!isFitted) heights.push(0, panel.top);
  if (panel.limit && (view.toLimit || (!isFitted && limitIsNear(panel)))) heights.push(limitHeight(panel));
  const [low, high] = [Math.min(...heights), Math.max(...heights)];
  const span = Math.max(high - low, high * 0.002) || 1;
  return [Math.max(low - 0.15 * span, 0), high + 0.25 * span];
}

function addPanel(figure, timeline, title, panel, index, domain) {
  const yaxis = `y${index + 2}`;
  const styles = Object.entries(curveStyles()).filter(([name]) => panel.curves[name]);
  const range = heightRange(panel, styles, timeline.zoom);
  for (const [name, style] of styles) {
    figure.data.push(curveTrace(panel.curves[name], style, yaxis));
    figure.legend.push(style);
  }
  figure.layout.annotations.push(panelTitle(title, panel.unit, domain[1]));
  figure.layout[`yaxis${index + 2}`] = yAxis({ domain, range });
  if (panel.limit) addLimit(figure, panel.limit, yaxis, domain[1], range);
  if (panel.peak) addPeak(figure, timeline, panel.peak, panel.curves.peak ? "blue" : "violet", yaxis, range);
}

function addLimit(figure, limit, yaxis, top, range) {
  figure.data.push({
    x: [...limit.x, view.rank.memory.end], y: [...limit.y, limit.y.at(-1)], yaxis, name: tr("Limit"), mode: "lines",
    line: { color: colour("red"), width: 1.5, dash: "4px,3px", shape: "hv" },
  });
  const isInView = Math.min(...limit.y) <= range[1];
  const text = narrow.matches ? tr("own limit: {size}", { size: limit.text }) : tr("limit for this process: {size}", { size: limit.text });
  figure.layout.annotations.push(panelLabel(text + (isInView ? "" : " ↑"), 1, top, isInView ? "red" : "muted"));
}

// The figure of a tile: a point on the curve or, if the trace does not say when it was, a dotted level.
function addPeak(figure, timeline, { x, y, text }, tone, yaxis, [low, high]) {
  const [start, end] = timeline.range;
  if (y < low || y > high || x < start || x > end) return;
  const style = { yaxis, name: tr("Highest"), marker: { color: colour(tone), size: 6 }, line: { color: colour(tone), width: 1.25, dash: "2px,3px" } };
  figure.data.push(x === undefined
    ? { ...style, mode: "lines", x: [start, end], y: [y, y] }
    : { ...style, mode: "markers", x: [x], y: [y], cliponaxis: false });
  const at = x ?? start;
  figure.layout.annotations.push({
    x: at, y, yref: yaxis, text: `<b>${text}</b>`, showarrow: false, yshift: 12, bgcolor: faded("card", 0.75), borderpad: 0,
    xanchor: at > (start + end) / 2 ? "right" : "left", font: { color: colour(tone) },
  });
}

const bands = (spans) => spans.map((span) => `M${span.start},0V1H${span.end}V0Z`).join("");

// Each stage is a box on a ribbon above the panels, and all but training cast a shadow on them.
function addStages(figure, spans, [start, end]) {
  const names = [...new Set(spans.map((span) => span.name))].sort((a, b) => (b === "train") - (a === "train"));
  for (const name of names) {
    const own = spans.filter((span) => span.name === name && span.end > start && span.start < end)
      .map((span) => ({ start: Math.max(span.start, start), end: Math.min(span.end, end) }));
    const tone = STAGE_TONES.get(name) ?? "grey";
    if (name === "init" || STAGE_TONES.has(name)) figure.legend.push({ name: stageName(name), tone, mark: "box" });
    if (!own.length) continue;
    figure.data.push({
      type: "bar", orientation: "h", width: 1,
      base: own.map((span) => span.start), x: own.map((span) => span.end - span.start), y: own.map(() => 0.5),
      marker: { color: faded(tone, name === "train" ? 0.22 : 0.55), line: { width: 0 } },
      text: own.map((span) => (span.end - span.start > (end - start) / (narrow.matches ? 4 : 12) ? escaped(stageName(name)) : "")),
      textposition: "inside", insidetextanchor: "start", textangle: 0, textfont: { size: 11, color: colour("text") },
    });
    if (name === "train") continue;
    figure.layout.shapes.push({
      type: "path", path: bands(own), xref: "x", yref: "paper", layer: "below", fillcolor: faded(tone, 0.07), line: { width: 0 },
    });
  }
}

// A glyph above the ribbon and, but for saves, which have a box there, a line or a band down the panels.
function addMarks(figure, marks, [start, end]) {
  const glyphs = [];
  for (const [kind, style] of Object.entries(markStyles())) {
    const own = marks.filter((mark) => mark.kind === kind);
    if (!own.length) continue;
    const x = own.map((mark) => (mark.start + mark.end) / 2).filter((at) => at >= start && at <= end);
    glyphs.push(...x.map((at) => ({ at, style })));
    figure.legend.push(style);
    figure.data.push({
      name: style.name, x, y: x.map(() => 1.5), cliponaxis: false,
      mode: "text", text: style.glyph, textfont: { color: colour(style.tone), size: 12 },
    });
    if (kind === "save") continue;
    figure.layout.shapes.push({
      type: "path", path: bands(own), xref: "x", yref: "paper",
      layer: "below", fillcolor: faded(style.tone, 0.15), line: { width: 1, color: faded(style.tone, 0.6) },
    });
  }
  nameMarks(figure, glyphs, [start, end]);
}

// A name stands beside its glyph, on the side that has room. The legend has those that get none.
function nameMarks({ layout }, glyphs, [start, end]) {
  const [gap, width] = [8, layout.width - 70];
  const pen = Object.assign(element("canvas").getContext("2d"), { font: `12px ${layout.font.family}` });
  const pixelOf = (at) => ((at - start) / (end - start)) * width;
  const taken = glyphs.map(({ at }) => [pixelOf(at) - gap + 1, pixelOf(at) + gap - 1]);
  const isFree = ([left, right]) => left >= 0 && right <= width && taken.every(([from, to]) => to <= left || from >= right);
  for (const { at, style } of glyphs) {
    const [pixel, length] = [pixelOf(at), pen.measureText(style.name).width + 2 * gap];
    const sides = { left: [pixel + gap, pixel + length], right: [pixel - length, pixel - gap] };
    const xanchor = Object.keys(sides).find((side) => isFree(sides[side]));
    if (!xanchor) continue;
    taken.push(sides[xanchor]);
    layout.annotations.push({
      x: at, y: 1.5, xanchor, xshift: xanchor === "left" ? 6 : -6, text: style.name, showarrow: false, font: { color: colour(style.tone) },
    });
  }
}

// Says why a tile's figure is not the top of its curve.
function peakNotes(tile, { text: size, drawn, start_up: startUp, exceeded }) {
  const undated = charts.of_calls
    ? tr("{tile} is {size}, and the curve reaches {drawn}. The peak came before the first reading or after the last, or between calls, as when a model is loaded. The trace does not say when, so it is the dotted line.", { tile, size, drawn })
    : tr("{tile} is {size}, and the curve reaches {drawn}. The peak came outside the steps, as when training is set up or a checkpoint is loaded. The trace does not say when, so it is the dotted line.", { tile, size, drawn });
  return [
    drawn && undated,
    startUp && tr("{tile} is {size}, which leaves out start-up. There the curve reaches {drawn}.", { tile, size, drawn: startUp }),
    exceeded && tr("{tile} is {size}, from the counter of peaks. The curve also has single readings, which reach {drawn}.", { tile, size, drawn: exceeded }),
  ];
}

function memoryNotes({ panels, thinned, workers }) {
  const tiles = { tensors: tr("Tensor peak"), process: tr("Process peak") };
  return [
    ...Object.entries(panels).flatMap(([name, { peak }]) => (peak ? peakNotes(tiles[name], peak) : [])),
    workers && tr("The workers reached {size} between the samples on their curve.", { size: workers }),
    charts.of_calls && tr("Memory is read after some of the calls, and a peak is the highest since the reading before. Calls are counted over all predictors."),
    !charts.of_calls && thinned && tr("This run is thinned: each stretch of time shows its highest and lowest point."),
  ];
}

function plotMemory(timeline) {
  const { memory } = view.rank;
  const titles = { tensors: tr("Tensors"), process: tr("Process") };
  const shown = Object.entries(memory.panels);
  const lanes = memory.marks.some((mark) => mark.kind in markStyles()) ? 2 : 1;
  const height = lanes * LANE + 150 * Math.max(shown.length, 1);
  const ribbon = (lanes * LANE) / height;
  const layout = { ...baseLayout(timeline.chart, height + 50), barmode: "overlay", annotations: [], shapes: [] };
  const figure = { data: [], legend: [], layout };
  const share = (1 - ribbon) / shown.length;
  shown.forEach(([name, panel], index) => {
    const top = 1 - ribbon - index * share;
    addPanel(figure, timeline, titles[name], panel, index, [Math.max(top - share, 0), top - 32 / height]);
  });
  addStages(figure, charts.of_calls ? [] : memory.spans, timeline.range); // a service has but one
  addMarks(figure, memory.marks, timeline.range);
  layout.yaxis = { range: [0, lanes], visible: false, domain: [1 - ribbon, 1] };
  layout.xaxis = xAxis({ anchor: `y${shown.length + 1}`, range: timeline.range, ...timeTicks(timeline) });
  showLegend("memory-legend", figure.legend);
  showNotes("memory-note", memoryNotes(memory));
  byId("to-limit").hidden = !shown.some(([, panel]) => panel.limit && (timeline.zoom || !limitIsNear(panel)));
  byId("to-limit").setAttribute("aria-pressed", view.toLimit);
  return figure;
}
