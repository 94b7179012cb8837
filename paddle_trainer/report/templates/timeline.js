// A chart with a cursor, a zoom along its x axis and a table, for the mouse, touch and the keyboard.
// Plotly only draws it. Its own handlers would take the focus from the keys, and a tap for a double click.
"use strict";

const NARROWEST = 1e-6; // of the whole axis. Far below it, ticks no longer differ.
const LEAST_DRAG = 6; // pixels
const REACH = 14; // pixels around a mark, whose own row may be far narrower than a finger
const ZOOM_KEYS = { "+": 0.5, "=": 0.5, "-": 2, Escape: Infinity };

// Each row covers the x axis from `start` to `end`. It has a `key` that is the same in each language and rank,
// a `name`, and a figure or null for each of the `columns`.
class Timeline {
  columns = [];
  rows = [];
  marks = []; // the `x` and the `row` of each
  zoom = null; // the range in view, unless that is all of it
  #chosen = null; // the row that was clicked, tapped or moved to
  #hovered = null;
  #pointers = new Map(); // those that are down, with where each began and is
  #rangeAtPinch = null; // until the last finger has lifted
  #lastPointerType = "";
  #isDrawDue = false;

  // `describe` gives the rows of the chosen rank, or null if it has none. `plot` gives Plotly's data and layout.
  constructor(name, section, describe, plot) {
    Object.assign(this, { name, section, describe, plot });
  }

  // Binds it to the page that is shown, and to its rank.
  show() {
    const section = byId(this.section);
    const content = section && this.describe();
    if (section) section.hidden = !content;
    this.frame = content && byId(`${this.name}-frame`);
    if (!content) return;
    const key = this.rows[this.#chosen]?.key;
    Object.assign(this, { marks: [], wordy: [], ...content });
    if (this.rows[this.#chosen]?.key !== key) this.#chosen = this.rows.findIndex((row) => row.key === key);
    if (!this.rows[this.#chosen]) this.#chosen = null;
    this.#hovered = null;
    this.#bind();
    this.#zoomTo(this.zoom);
  }

  #bind() {
    const { name, frame } = this;
    [this.chart, this.cursor, this.brush] = frame.children;
    this.readout = byId(`${name}-readout`);
    frame.onpointerdown = (event) => this.#down(event);
    frame.onpointermove = (event) => this.#move(event);
    frame.onpointerup = frame.onpointercancel = (event) => this.#up(event);
    frame.onpointerleave = () => this.#hover(null);
    frame.ondblclick = () => this.#lastPointerType === "mouse" && this.#zoomTo(null);
    frame.onfocus = () => frame.matches(":focus-visible") && this.#reveal();
    byId(`${name}-in`).onclick = () => this.#scale(0.5);
    byId(`${name}-out`).onclick = () => this.#scale(2);
    byId(`${name}-reset`).onclick = () => this.#zoomTo(null);
    lazyTable(`${name}-figures`, () => ({
      columns: [this.heading, ...this.columns],
      rows: this.rows.map((row) => [row.name, ...row.figures]),
      wordy: this.wordy,
    }));
  }

  get range() {
    return [...(this.zoom ?? this.whole)];
  }

  rowAt(x) {
    const index = this.rows.findIndex((row) => row.end >= x);
    return index < 0 ? this.rows.length - 1 : index;
  }

  isInView(row) {
    const [start, end] = this.range;
    return row.end > start && row.start < end;
  }

  draw() {
    if (!this.frame) return;
    const { data, layout } = this.plot(this);
    Plotly.react(this.chart, data, layout, { staticPlot: true });
    this.#showCursor();
  }

  // The zoom

  #setZoom(range) {
    const [first, last] = this.whole;
    const width = range ? Math.max(range[1] - range[0], (last - first) * NARROWEST) : Infinity;
    const start = range && clamp(range[0], first, last - width);
    this.zoom = width < last - first ? [start, start + width] : null;
  }

  #zoomTo(range) {
    this.#setZoom(range);
    this.draw();
  }

  // Around the row that the readout shows, and no further in than that row.
  #scale(factor) {
    const [start, end] = this.range;
    this.#chosen = this.#hovered ?? this.#chosen;
    const row = this.rows[this.#chosen];
    const width = Math.max((end - start) * factor, row ? Math.min(row.end - row.start, end - start) : 0);
    const middle = row ? (row.start + row.end) / 2 : (start + end) / 2;
    this.#zoomTo(Number.isFinite(width) ? [middle - width / 2, middle + width / 2] : null);
  }

  // The pointer

  #pixelOf({ clientX }) {
    return clientX - this.chart.getBoundingClientRect().left - this.chart._fullLayout._size.l;
  }

  #xAt(pixel, [start, end] = this.range) {
    return start + ((end - start) * pixel) / this.chart._fullLayout._size.w;
  }

  #pixelAt(x) {
    const [start, end] = this.range;
    return ((x - start) / (end - start)) * this.chart._fullLayout._size.w;
  }

  #rowUnder(event) {
    const pixel = clamp(this.#pixelOf(event), 0, this.chart._fullLayout._size.w);
    const isAmongMarks = event.clientY - this.chart.getBoundingClientRect().top < this.marksHeight;
    const distance = (mark) => Math.abs(this.#pixelAt(mark.x) - pixel);
    const near = isAmongMarks ? this.marks.filter((mark) => distance(mark) <= REACH) : [];
    return near.sort((a, b) => distance(a) - distance(b))[0]?.row ?? this.rowAt(this.#xAt(pixel));
  }

  #down(event) {
    if (event.button) return;
    this.#lastPointerType = event.pointerType;
    this.frame.setPointerCapture(event.pointerId);
    this.#pointers.set(event.pointerId, { now: this.#pixelOf(event) });
    for (const pointer of this.#pointers.values()) pointer.began = pointer.now;
    if (this.#pointers.size > 1) this.#rangeAtPinch = this.range;
  }

  #move(event) {
    const pointer = this.#pointers.get(event.pointerId);
    if (!pointer) return this.#hover(this.#rowUnder(event));
    pointer.now = this.#pixelOf(event);
    if (this.#rangeAtPinch) this.#pinch();
    else if (event.pointerType === "mouse") this.#cover(this.brush, pointer.began, pointer.now);
    else if (Math.abs(pointer.now - pointer.began) >= LEAST_DRAG) this.#choose(this.#rowUnder(event));
  }

  // What lay under each of two fingers stays under it.
  #pinch() {
    const [left, right] = [...this.#pointers.values()].sort((a, b) => a.began - b.began);
    if (!right || Math.min(right.began - left.began, right.now - left.now) < LEAST_DRAG) return;
    const [from, to] = [left, right].map((pointer) => this.#xAt(pointer.began, this.#rangeAtPinch));
    const perPixel = (to - from) / (right.now - left.now);
    const start = from - left.now * perPixel;
    this.#setZoom([start, start + this.chart._fullLayout._size.w * perPixel]);
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => {
      this.#isDrawDue = false;
      this.draw();
    });
  }

  #up(event) {
    const pointer = this.#pointers.get(event.pointerId);
    const hasPinched = this.#rangeAtPinch !== null;
    this.#pointers.delete(event.pointerId);
    this.brush.hidden = true;
    if (!this.#pointers.size) this.#rangeAtPinch = null;
    if (!pointer || hasPinched || event.type === "pointercancel") return; // a swipe that scrolls the page cancels
    if (event.pointerType === "mouse" && Math.abs(pointer.now - pointer.began) >= LEAST_DRAG) {
      const ends = [pointer.began, pointer.now].map((pixel) => clamp(this.#xAt(pixel), ...this.range));
      this.#zoomTo(ends.sort((a, b) => a - b));
    } else this.#choose(this.#rowUnder(event));
  }

  #hover(index) {
    if (index === this.#hovered) return;
    this.#hovered = index;
    this.#showCursor();
  }

  #choose(index) {
    this.#chosen = index;
    this.#hovered = null;
    this.#showCursor();
  }

  // The keyboard

  get isUnderThePointer() {
    return Boolean(this.frame) && this.#hovered !== null;
  }

  get hasFocus() {
    return Boolean(this.frame) && byId(this.section).contains(document.activeElement);
  }

  // Returns whether it has used the key. Only the chart itself takes those that would otherwise scroll.
  press(key) {
    const [index, last] = [this.#hovered ?? this.#chosen, this.rows.length - 1];
    const moves = {
      ArrowRight: index === null ? this.rows.findIndex((row) => this.isInView(row)) : index + 1,
      ArrowLeft: index === null ? this.rows.findLastIndex((row) => this.isInView(row)) : index - 1,
      PageDown: index + Math.ceil(last / 10),
      PageUp: index - Math.ceil(last / 10),
      Home: 0,
      End: last,
    };
    const isOnChart = document.activeElement === this.frame;
    if (key in ZOOM_KEYS) this.#scale(ZOOM_KEYS[key]);
    else if (key in moves && isOnChart && last >= 0) this.#moveTo(clamp(moves[key], 0, last));
    else return false;
    if (isOnChart) this.#reveal();
    return true;
  }

  #moveTo(index) {
    this.#choose(index);
    if (!this.isInView(this.rows[index])) this.#scale(1);
  }

  #reveal() {
    this.frame.parentElement.scrollIntoView({ block: "nearest" });
  }

  // What it shows

  #cover(box, ...pixels) {
    const plot = this.chart._fullLayout._size;
    const [left, right] = pixels.map((pixel) => clamp(pixel, 0, plot.w)).sort((a, b) => a - b);
    box.style.cssText = `left: ${plot.l + left}px; width: ${right - left}px; top: ${plot.t}px; height: ${plot.h}px`;
    box.hidden = false;
  }

  #showCursor() {
    const row = this.rows[this.#hovered ?? this.#chosen];
    this.cursor.hidden = true;
    if (!row) {
      const hint = touch.matches
        ? tr("Tap the chart to read it, and pinch to zoom.")
        : tr("Point at the chart, or focus it and use the arrow keys. Drag to zoom.");
      return this.readout.replaceChildren(hint);
    }
    showReadout(this.readout, row.name, this.columns, row.figures);
    if (this.isInView(row)) this.#cover(this.cursor, this.#pixelAt(row.start), this.#pixelAt(row.end));
  }
}
