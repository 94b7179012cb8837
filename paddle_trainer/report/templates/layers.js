// The layers of the chosen rank, and the lines of the one that is open.
"use strict";

const times = (node) => (node.count > 1 ? ` ×${node.count}` : "");
const layerColumns = () => [tr("Type"), tr("Activations"), tr("Parameters"), charts.of_calls ? tr("Time") : tr("Forward")];
const layerFigures = (node) => [node.type, node.activations[1], node.parameters[1], node.time[1]];

// From the model down to a node.
function pathTo(index) {
  const path = [];
  for (let each = index; each !== null; each = view.rank.layers[each].parent) path.unshift(each);
  return path;
}

function layerButton(index, label) {
  return Object.assign(element("button", label), { onclick: () => openLayer(index) });
}

function openLayer(index) {
  view.layer = index;
  drawLayers();
  byId("layer-path").lastElementChild.focus();
}

// Plotly's own path loses its labels on a narrow screen, and no key reaches it.
function showLayerPath(nodes) {
  const path = pathTo(view.layer).map((index) => layerButton(index, nodes[index].label + times(nodes[index])));
  path.at(-1).setAttribute("aria-current", "true");
  byId("layer-path").replaceChildren(...path);
}

function showLines() {
  const lines = document.querySelector(`#lines [data-rank="${view.rank.rank}"]`);
  if (!lines) return;
  const groups = [...lines.querySelectorAll("tbody")];
  for (const group of groups) group.hidden = !pathTo(Number(group.dataset.node)).includes(view.layer);
  const hasAny = groups.some((group) => !group.hidden);
  lines.querySelector(".no-lines").hidden = hasAny;
  lines.querySelector(".scroll").hidden = !hasAny;
}

function layerTable() {
  const rows = view.rank.layers.map((node, index) => [layerButton(index, node.name + times(node)), ...layerFigures(node)]);
  return { columns: [tr("Layer"), ...layerColumns()], rows, wordy: [1] };
}

// The labels and the figures of a node. A touch screen has no pointer to hover with, so the open one's are read out.
function layerDetails(node) {
  return [[...layerColumns(), tr("All tensors in its backward")], [...layerFigures(node), node.backward]];
}

function hoverText(node) {
  const [labels, figures] = layerDetails(node);
  const lines = figures.flatMap((figure, i) => (figure ? [`${labels[i]}: ${figure}`] : []));
  return [`<b>${escaped(node.name)}</b>`, ...lines.map(escaped)].join("<br>");
}

function icicle(nodes, depths, rows) {
  // Shared weights make sublayers add up to more than their parent, which Plotly refuses as "total" values.
  const own = nodes.map((node) => node[view.figure][0]);
  for (const node of nodes.slice(1)) own[node.parent] -= node[view.figure][0];
  return {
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
    hovertext: nodes.map(hoverText),
    hovertemplate: "%{hovertext}<extra></extra>",
    marker: { colors: depths.map((depth) => colour(`layer-${Math.min(depth, 4)}`)), line: { width: 2, color: colour("card") } },
    root: { color: colour("layer-0") },
    leaf: { opacity: 1 },
    pathbar: { visible: false },
  };
}

function drawLayers() {
  const nodes = view.rank.layers;
  if (!nodes.length) return;
  const chart = byId("layer-chart");
  const paths = nodes.map((_, index) => pathTo(index));
  const deepest = paths.reduce((most, path) => (path.includes(view.layer) ? Math.max(most, path.length) : most), 0);
  const rows = Math.min(deepest - paths[view.layer].length + 1, 8);
  const layout = { ...baseLayout(chart, 8 + 46 * rows), margin: { l: 0, r: 0, t: 8, b: 0 }, uniformtext: { minsize: 9, mode: "hide" } };
  Plotly.newPlot(chart, [icicle(nodes, paths.map((path) => path.length - 1), rows)], layout, { displayModeBar: false });
  chart.on("plotly_icicleclick", ({ nextLevel }) => {
    if (nextLevel) setTimeout(() => openLayer(Number(nextLevel.slice(1))));
    return false;
  });
  const open = nodes[view.layer];
  showReadout(byId("layer-readout"), open.name + times(open), ...layerDetails(open));
  showLayerPath(nodes);
  showLines();
  for (const button of byId("layer-figure").children) button.setAttribute("aria-pressed", button.value === view.figure);
}

// Binds the section to the page that is shown, and to its rank.
function showLayers() {
  if (!byId("layers")) return;
  for (const part of document.querySelectorAll("[data-with-layers]")) part.hidden = !view.rank.layers.length;
  for (const button of byId("layer-figure").children) {
    button.onclick = () => {
      view.figure = button.value;
      drawLayers();
    };
  }
  lazyTable("layer-figures", layerTable);
  drawLayers();
}
