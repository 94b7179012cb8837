// The time of each step, what each step offloaded, and what a predictor needs for each size of input.
"use strict";

// A row for each step or, in a long run, for each block of steps. `nameOfBlock` names those.
function describeSteps({ first, last }, series, nameOfBlock) {
  const rows = first.map((step, i) => ({
    key: step,
    start: step - 0.5,
    end: last[i] + 0.5,
    name: step === last[i] ? tr("Step {step:,}", { step }) : nameOfBlock({ first: step, last: last[i] }),
    figures: series.map(({ y, unit }) => amount(y[i], unit)),
  }));
  return { heading: tr("When"), columns: series.map(({ name }) => name), rows, whole: [rows[0].start, rows.at(-1).end] };
}

function stepTraces({ rows }, series, yaxis = "y") {
  const x = rows.map((row) => (row.start + row.end) / 2);
  const width = rows.map((row) => row.end - row.start - (rows.length > 100 ? 0 : 0.2));
  return series.map(({ name, y, tone, mark }) => (mark === "box"
    ? { type: "bar", name, x, y, yaxis, width, marker: { color: colour(tone), line: { width: 0 } } }
    : { mode: "lines", name, x, y, yaxis, line: { color: colour(tone), width: 1 } }));
}

// From zero, since these are bars, to the highest that is in view.
function barRange(timeline, series) {
  const heightOf = (i, mark) => series.reduce((sum, one) => sum + (one.mark === mark ? one.y[i] ?? 0 : 0), 0);
  const heights = timeline.rows.map((row, i) => (timeline.isInView(row) ? Math.max(heightOf(i, "box"), heightOf(i, "line")) : 0));
  return [0, 1.08 * Math.max(...heights) || 1];
}

function stepAxis({ range }, anchor = "y") {
  const title = { text: tr("Step number"), standoff: 6, font: { size: 12 } };
  return xAxis({ title, anchor, range, tickformat: ",d", dtick: range[1] - range[0] < 12 ? 1 : undefined });
}

// Time of each step

function timeSeries({ phases, untimed, slowest, all_shown: isEachShown, unit }) {
  const boxes = [
    { name: tr("Data"), y: phases.data, tone: "amber" },
    { name: tr("Forward"), y: phases.forward, tone: "blue" },
    { name: tr("Backward"), y: phases.backward, tone: "teal" },
    { name: tr("Optimizer"), y: phases.optimizer, tone: "violet" },
    { name: tr("Other"), y: phases.other, tone: "grey" },
    { name: tr("Not timed by phase"), y: untimed, tone: "layer-2" },
  ];
  const line = { name: tr("Slowest step"), y: isEachShown ? [] : slowest, tone: "muted", mark: "line" };
  return [...boxes, line].filter(({ y }) => y.some((value) => value !== null)).map((one) => ({ mark: "box", unit, ...one }));
}

function describeTime() {
  const { time } = view.rank;
  return time && describeSteps(time, timeSeries(time), (block) => tr("Mean of steps {first:,} to {last:,}", block));
}

function plotTime(timeline) {
  const { time } = view.rank;
  const series = timeSeries(time);
  showLegend("time-legend", series);
  showNotes("time-note", [
    time.untimed.some((value) => value !== null) &&
      tr("Some steps have only their whole time: timing their phases would have made the host wait for the device, or the run ended first."),
  ]);
  const yaxis = yAxis({ ticksuffix: ` ${time.unit}`, range: barRange(timeline, series) });
  return { data: stepTraces(timeline, series), layout: { ...baseLayout(timeline.chart, 220), barmode: "stack", xaxis: stepAxis(timeline), yaxis } };
}

// Offloading

function offloadSeries({ activations, optimizer, time, unit, time_unit: timeUnit }) {
  const sizes = [
    { name: tr("Activations"), y: activations, tone: "blue", mark: "box", unit },
    { name: tr("Optimizer state"), y: optimizer, tone: "violet", mark: "box", unit },
  ];
  const times = [{ name: tr("Time spent copying"), y: time, tone: "grey", mark: "box", unit: timeUnit }];
  return [sizes.filter(({ y }) => y.some(Boolean)), times];
}

function describeOffload() {
  const { offload } = view.rank;
  return offload && describeSteps(offload, offloadSeries(offload).flat(), (block) => tr("Most in steps {first:,} to {last:,}", block));
}

function plotOffload(timeline) {
  const { offload } = view.rank;
  const [sizes, times] = offloadSeries(offload);
  showLegend("offload-legend", [...sizes, ...times]);
  const layout = {
    ...baseLayout(timeline.chart, 290),
    barmode: "stack",
    xaxis: stepAxis(timeline, "y2"),
    yaxis: yAxis({ domain: [0.48, 0.92], range: barRange(timeline, sizes) }),
    yaxis2: yAxis({ domain: [0, 0.33], range: barRange(timeline, times), nticks: 4 }),
    annotations: [panelTitle(tr("Moved in a step"), offload.unit, 0.92), panelTitle(times[0].name, offload.time_unit, 0.33)],
  };
  return { data: [...stepTraces(timeline, sizes), ...stepTraces(timeline, times, "y2")], layout };
}

// Memory against input size

// The chosen predictor, or else the one that needed most.
function shownPredictor() {
  const { sizes } = view.rank;
  return sizes.find(({ name }) => name === view.predictor) ?? [...sizes].sort((a, b) => b.peak - a.peak)[0];
}

// A row reaches half way to its neighbours.
function describeSizes() {
  const shown = shownPredictor();
  if (!shown) return null;
  const { x, shape, text, call } = shown;
  const options = view.rank.sizes.map(({ name }) => new Option(name, name, false, name === shown.name));
  byId("predictor").replaceChildren(...options);
  byId("predictor").hidden = options.length < 2;
  const whole = [0, 1.08 * Math.max(x.at(-1), 1)];
  const rows = x.map((elements, i) => ({
    key: `${shown.name} ${elements}`,
    start: i ? (x[i - 1] + elements) / 2 : whole[0],
    end: i + 1 < x.length ? (elements + x[i + 1]) / 2 : whole[1],
    name: shape[i].join(" × ") || tr("a scalar"),
    figures: [count(elements), text[i], count(call[i])],
  }));
  return { heading: tr("Largest input"), columns: [tr("Elements"), tr("Needed"), tr("In call")], rows, whole };
}

function plotSizes(timeline) {
  const { name, unit, x, y, buffers } = shownPredictor();
  const { range } = timeline;
  const heights = y.filter((_, i) => timeline.isInView(timeline.rows[i]));
  showNotes("size-note", [
    tr("Each point is the call that needed most, of those with inputs of about that size."),
    buffers && tr("This predictor keeps {size} of buffers from its largest call. Smaller calls reuse them, and may need that much more on their own.", { size: buffers }),
  ]);
  const layout = {
    ...baseLayout(timeline.chart, 250),
    xaxis: xAxis({ range, title: { text: tr("Elements in a call's inputs"), standoff: 6, font: { size: 12 } }, tickformat: ",d", nticks: narrow.matches ? 4 : 9 }),
    yaxis: yAxis({ domain: [0, 0.9], range: [0, 1.12 * Math.max(...heights) || 1] }),
    annotations: [panelTitle(name, unit, 0.9)],
  };
  return { data: [{ x, y, name: tr("Needed"), mode: "markers", marker: { color: colour("blue"), size: 8 } }], layout };
}
