// What the charts over time have in common: a cursor for pointer and keyboard, a zoom, and a table of their figures.
// Text goes in as text nodes only.
"use strict";

const NARROWEST = 1e-6; // of the whole axis. Far below it, ticks no longer differ.
const byId = (id) => document.getElementById(id);

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

// A table of thousands of rows is built only while it is open. Returns a function that refreshes it.
function lazyTable(id, content) {
  const details = byId(id);
  const line = (cells) => element("tr", ...cells.map((cell, i) => element(i ? "td" : "th", cell ?? "")));
  const fill = () => {
    if (!details.open) return;
    const { columns, rows } = content();
    const head = element("thead", element("tr", ...columns.map((name) => element("th", name))));
    details.lastElementChild.replaceChildren(element("table", head, element("tbody", ...rows.map(line))));
  };
  details.ontoggle = fill;
  return fill;
}

// Each row covers the x axis from `start` to `end`, and has a `name` and a figure or null for each of the `columns`.
class Timeline {
  columns = [];
  rows = [];
  zoom = null; // the range in view, unless that is all of it
  #index = null;

  constructor(name, redraw) {
    this.frame = byId(`${name}-frame`);
    this.chart = byId(`${name}-chart`);
    this.readout = byId(`${name}-readout`);
    this.redraw = redraw;
    this.fillTable = lazyTable(`${name}-figures`, () => ({
      columns: ["When", ...this.columns], rows: this.rows.map((row) => [row.name, ...row.figures]),
    }));
    this.frame.onpointermove = this.frame.onpointerdown = (event) => this.#point(event);
    this.frame.onkeydown = (event) => this.#press(event);
    byId(`${name}-in`).onclick = () => this.#scale(0.5);
    byId(`${name}-out`).onclick = () => this.#scale(2);
    byId(`${name}-reset`).onclick = () => this.#zoomTo(null);
    new ResizeObserver(() => this.chart.layout && Plotly.Plots.resize(this.chart).then(() => this.#show())).observe(this.frame);
  }

  setRows(columns, rows, whole) {
    Object.assign(this, { columns, rows, whole });
    this.#index = null;
    this.fillTable();
  }

  get range() {
    return [...(this.zoom ?? this.whole)];
  }

  rowAt(x) {
    const index = this.rows.findIndex((row) => row.end >= x);
    return index < 0 ? this.rows.length - 1 : index;
  }

  draw(data, layout, config) {
    Plotly.newPlot(this.chart, data, { ...layout, hovermode: false }, { ...config, doubleClick: false });
    this.chart.on("plotly_doubleclick", () => this.#zoomTo(null));
    this.chart.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change || "xaxis.range[1]" in change) setTimeout(() => this.#zoomTo(this.chart.layout.xaxis.range));
    });
    this.#show();
  }

  #zoomTo(range) {
    const whole = this.whole[1] - this.whole[0];
    const width = range ? Math.max(range[1] - range[0], whole * NARROWEST) : whole;
    this.zoom = width < whole ? [range[0], range[0] + width] : null;
    this.redraw();
  }

  #centreOn(middle, width) {
    const start = Math.max(Math.min(middle - width / 2, this.whole[1] - width), this.whole[0]);
    this.#zoomTo([start, start + width]);
  }

  #scale(factor) {
    const [start, end] = this.range;
    const row = this.rows[this.#index] ?? { start, end };
    this.#centreOn((row.start + row.end) / 2, (end - start) * factor);
  }

  #point({ clientX }) {
    const { xaxis } = this.chart._fullLayout;
    this.#index = this.rowAt(xaxis.p2l(clientX - this.chart.getBoundingClientRect().left - xaxis._offset));
    this.#show();
  }

  #press(event) {
    const last = this.rows.length - 1;
    const moves = {
      ArrowRight: (this.#index ?? -1) + 1, ArrowLeft: (this.#index ?? last + 1) - 1, Home: 0, End: last,
      PageDown: this.#index + Math.ceil(last / 10), PageUp: this.#index - Math.ceil(last / 10),
    };
    const factors = { "+": 0.5, "=": 0.5, "-": 2, Escape: Infinity };
    if (event.ctrlKey || event.altKey || event.metaKey || last < 0) return;
    if (event.key in moves) this.#moveTo(Math.min(Math.max(moves[event.key], 0), last));
    else if (event.key in factors) this.#scale(factors[event.key]);
    else return;
    event.preventDefault();
  }

  #moveTo(index) {
    this.#index = index;
    const [start, end] = this.range;
    const row = this.rows[index];
    if (row.end <= start || row.start >= end) this.#scale(1);
    else this.#show();
  }

  #show() {
    const row = this.rows[this.#index];
    const cursor = this.frame.lastElementChild;
    cursor.hidden = !row;
    if (!row) return this.readout.replaceChildren("Point at the chart, or focus it and use the arrow keys.");
    const figures = row.figures.flatMap((figure, i) =>
      (figure ? [element("span", `${this.columns[i]} `, element("b", figure))] : []));
    this.readout.replaceChildren(element("b", row.name), ...figures);
    const { xaxis, _size: plot } = this.chart._fullLayout;
    const [left, right] = [row.start, row.end].map((x) => Math.min(Math.max(xaxis.l2p(x), 0), plot.w));
    cursor.style.cssText = `left: ${plot.l + left}px; width: ${right - left}px; top: ${plot.t}px; height: ${plot.h}px`;
  }
}
