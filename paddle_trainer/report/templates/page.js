// Shows the page in one language and for one rank, and switches either in place.
"use strict";

const memoryLine = new Timeline("memory", "memory", describeMemory, plotMemory);
const sizeLine = new Timeline("size", "sizes", describeSizes, plotSizes);
const timelines = [
  memoryLine,
  sizeLine,
  new Timeline("offload", "offload", describeOffload, plotOffload),
  new Timeline("time", "steps", describeTime, plotTime),
];
const templates = [...document.querySelectorAll("body > template")];
const pages = [document.querySelector(".page"), ...templates.map(({ content }) => content.firstElementChild)];

function show() {
  for (const part of document.querySelectorAll("[data-rank]")) part.hidden = Number(part.dataset.rank) !== view.rank.rank;
  for (const timeline of timelines) timeline.show();
  showLayers();
  for (const button of document.querySelectorAll(".language")) button.onclick = () => switchLanguage(button.value);
  if (byId("rank")) Object.assign(byId("rank"), { value: view.rank.rank, onchange: ({ target }) => switchRank(Number(target.value)) });
  if (byId("predictor")) byId("predictor").onchange = ({ target }) => switchPredictor(target.value);
  byId("to-limit").onclick = () => {
    view.toLimit = !view.toLimit;
    memoryLine.draw();
  };
}

// Sections differ in height, so the one at the top of the window is put back where it was.
function keepingThePlace(change) {
  const toolbar = document.querySelector(".toolbar").offsetHeight;
  const top = [...document.querySelectorAll("main > [id]")].find((part) => part.getBoundingClientRect().bottom > toolbar);
  const [before, wasScrolled] = [top.getBoundingClientRect().top, scrollY > 0];
  change();
  show();
  if (wasScrolled && byId(top.id)?.offsetHeight) scrollBy(0, byId(top.id).getBoundingClientRect().top - before);
}

function switchLanguage(language) {
  const [before, after] = [view.language, language].map((each) => pages.find((page) => page.dataset.language === each));
  keepingThePlace(() => {
    view.language = language;
    before.replaceWith(after);
    for (const details of after.querySelectorAll("details")) details.open = Boolean(before.querySelector(`#${details.id}[open]`));
    document.documentElement.lang = after.lang;
    document.title = after.dataset.title;
  });
  after.querySelector(".language").focus({ preventScroll: true });
}

// The open layer stays open if the other rank has it too.
function switchRank(number) {
  const open = view.rank.layers[view.layer];
  keepingThePlace(() => {
    view.rank = charts.ranks.find(({ rank }) => rank === number);
    view.layer = Math.max(view.rank.layers.findIndex(({ name, type }) => name === open?.name && type === open.type), 0);
  });
}

function switchPredictor(name) {
  view.predictor = name;
  sizeLine.zoom = null;
  sizeLine.show();
}

function drawAll() {
  for (const timeline of timelines) timeline.draw();
  drawLayers();
}

// A key goes to the chart that has the focus, or else to the one under the pointer, or else to the focus's section.
document.onkeydown = (event) => {
  if (event.ctrlKey || event.altKey || event.metaKey) return;
  const timeline = timelines.find(({ frame }) => frame === document.activeElement) ??
    timelines.find((each) => each.isUnderThePointer) ?? timelines.find((each) => each.hasFocus);
  if (timeline?.press(event.key)) event.preventDefault();
};

touch.onchange = dark.onchange = drawAll;
show();
let drawnWidth = document.body.clientWidth;
new ResizeObserver(() => {
  if (document.body.clientWidth === drawnWidth) return;
  drawnWidth = document.body.clientWidth;
  requestAnimationFrame(drawAll); // drawing changes the height, which must not happen inside the observer
}).observe(document.body);
