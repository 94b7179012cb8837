// What all the page's scripts share. Text goes into the page as text nodes only, and to Plotly only through `escaped`.
"use strict";

const byId = (id) => document.getElementById(id);
const charts = JSON.parse(byId("charts").textContent);
const words = JSON.parse(byId("words").textContent);
const narrow = matchMedia("(max-width: 760px)");
const touch = matchMedia("(pointer: coarse)");
const dark = matchMedia("(prefers-color-scheme: dark)");

// What the reader has chosen. It outlasts a change of language.
const view = {
  language: document.querySelector(".page").dataset.language,
  rank: charts.ranks[0],
  toLimit: false,
  figure: "activations",
  layer: 0,
  predictor: null,
};

// As in Python, but a figure is text or a whole number. The template must be one literal in double quotes.
function tr(template, figures = {}) {
  const translated = words[view.language][template] ?? template;
  return translated.replace(/\{(\w+)(:,)?\}/g, (_, name, isCount) => (isCount ? count(figures[name]) : figures[name]));
}

const count = (number) => number.toLocaleString("en");
const amount = (number, unit) =>
  (number == null ? null : `${number.toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })} ${unit}`);
// Plotly reads labels as a dialect of HTML, with links and styles.
const escaped = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const colour = (tone) => getComputedStyle(document.documentElement).getPropertyValue(`--${tone}`).trim();
const faded = (tone, alpha) => `rgba(${colour(tone).match(/\w\w/g).map((hex) => parseInt(hex, 16))},${alpha})`;
const clamp = (value, low, high) => Math.max(Math.min(value, high), low);

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function showReadout(readout, name, labels, figures) {
  const spans = figures.flatMap((figure, i) => (figure ? [element("span", `${labels[i]} `, element("b", figure))] : []));
  readout.replaceChildren(element("b", name), ...spans);
}

// An entry has a `name`, a `tone`, and a `glyph` or else a `mark`: "line" or "box".
function showLegend(id, entries) {
  const unique = new Map(entries.map((entry) => [entry.name, entry]));
  byId(id).replaceChildren(...[...unique.values()].map(({ name, tone, glyph, mark = "line" }) => {
    const swatch = glyph ? element("b", glyph) : Object.assign(element("i"), { className: mark });
    swatch.style[glyph ? "color" : "background"] = colour(tone);
    return element("span", swatch, name);
  }));
}

function showNotes(id, notes) {
  byId(id).replaceChildren(...notes.filter(Boolean).map((note) => Object.assign(element("p", note), { className: "note" })));
}

// A table of thousands of rows is built only while it is open. On a narrow screen each cell has its column's name.
function lazyTable(id, content) {
  const details = byId(id);
  details.ontoggle = () => {
    if (!details.open) return;
    const { columns, rows, wordy = [] } = content();
    const cell = (value, i) => {
      const node = element(i ? "td" : "th", value ?? "");
      if (i) node.dataset.label = columns[i];
      if (wordy.includes(i)) node.className = "words";
      return node;
    };
    const head = element("thead", element("tr", ...columns.map(cell).map(asHeading)));
    const body = element("tbody", ...rows.map((cells) => element("tr", ...cells.map(cell))));
    details.lastElementChild.replaceChildren(Object.assign(element("table", head, body), { className: "stacking" }));
  };
  details.ontoggle();
}

const asHeading = (cell) => Object.assign(element("th", cell.textContent), { className: cell.className });

function baseLayout(chart, height) {
  const font = { family: getComputedStyle(chart).fontFamily, size: 12, color: colour("muted") };
  return {
    width: chart.parentElement.clientWidth,
    height,
    font,
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 62, r: 8, t: 8, b: 42 }, // room for long ticks, or a zoom would move the plot under the fingers
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("line"), font: { ...font, color: colour("text") } },
  };
}

function xAxis(settings) {
  return { zeroline: false, showgrid: false, showline: true, linecolor: colour("line"), ticklabelstandoff: 4, ...settings };
}

function yAxis(settings) {
  return { automargin: true, zeroline: false, gridcolor: colour("track"), nticks: 5, tickformat: ",.8~r", ticklabelstandoff: 6, ...settings };
}

// A text above a panel whose top is at `y`, at its left (0) or its right (1).
function panelLabel(text, x, y, tone = "text") {
  return { text, x, y, xref: "paper", yref: "paper", yanchor: "bottom", showarrow: false, font: { color: colour(tone) } };
}

const panelTitle = (name, unit, y) => panelLabel(`<b>${escaped(name)}</b> (${unit})`, 0, y);
