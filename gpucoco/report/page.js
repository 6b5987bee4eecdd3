// Draws the pictures and runs the controls. Names reach the page only as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const classFilter = document.getElementById("class");
const FIRST_SHOWN = 8; // A gallery shows so many pictures until it is opened.
const FIRST_LISTED = 200; // Likewise for the rows of the label errors.
const MOST_NAMES = 12; // A picture names so many shapes until it is enlarged.
const NAME_SIZES = { small: 1 / 24, large: 1 / 56 }; // As shares of a picture's width.
const NAMED_FIRST = ["miss", "fp", "tp", "found", "ignored"];
const count = (number) => number.toLocaleString("en");
const rate = (part, whole) => (whole ? (part / whole).toFixed(3) : "–");
const isChosen = (position) => classFilter.value === "-1" || Number(classFilter.value) === position;
const isSwitchedOn = (kind) => document.querySelector(`#kinds [value=${kind}]`).checked;
let isPrinting = false;

// With as many decimals as it takes not to round to 0 or 1, nor across the threshold.
function scoreText(score, threshold) {
  for (let decimals = 2; decimals < 17; decimals++) {
    const rounded = Number(score.toFixed(decimals));
    const misleads = rounded === 0 || rounded === 1 || rounded >= threshold !== score >= threshold;
    if (rounded === score || !misleads) return score.toFixed(decimals);
  }
  return String(score);
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}
const html = (tag, attributes = {}, children = []) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, children = []) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Each model has a slider, whose positions are the thresholds at which its counts were taken. Its `classes` give the
// position of each of its own among the page's.
const sliders = data.models.map((model) => {
  const input = html("input", { type: "range", min: 0, max: model.thresholds.length - 1, value: model.start });
  const reset = html("button", { type: "button" }, ["Reset"]);
  const value = html("b");
  const totals = html("output");
  reset.addEventListener("click", () => {
    input.value = model.start;
    update();
  });
  const label = html("label", {}, [model.name ? `${model.name}: score from` : "Score from", input, value]);
  document.getElementById("sliders").append(html("div", { class: "slider" }, [label, reset, totals]));
  return { model, input, value, totals, threshold: () => model.thresholds[input.value] };
});

function totalsOf({ model, input }) {
  const sum = (read) => model.classes.reduce((total, listed, position) => total + (isChosen(listed) ? read(position) : 0), 0);
  const tp = sum((position) => model.tp[position][input.value]);
  const fp = sum((position) => model.fp[position][input.value]);
  return { tp, fp, gts: sum((position) => model.gts[position]) };
}

function showTotals(slider) {
  const { input, value, totals, threshold } = slider;
  const { tp, fp, gts } = totalsOf(slider);
  value.textContent = String(threshold());
  input.setAttribute("aria-valuetext", value.textContent);
  totals.textContent =
    (slider.model.floors ? "or each class's own threshold if higher: " : "") +
    `${count(tp)} found · ${count(fp)} false · ${count(gts - tp)} missed · ` +
    `precision ${rate(tp, tp + fp)} · recall ${rate(tp, gts)} · F1 ${rate(2 * tp, tp + fp + gts)}`;
}

// A GT's score is that of the detection which finds it, or null. A detection below the threshold has no kind.
function kindAt(shape, threshold) {
  const reaches = shape.score !== null && shape.score >= threshold;
  if (!shape.gt) return reaches ? shape.kind : null;
  return shape.kind ?? (reaches ? "found" : "miss");
}

const nameOf = (shape, threshold) => data.classes[shape.class] + (shape.gt ? "" : ` ${scoreText(shape.score, threshold(shape))}`);

function drawShape(shape, kind, threshold) {
  const parts = [svg("title", {}, [nameOf(shape, threshold)]), svg("path", { d: shape.path, class: shape.filled ? "filled" : "" })];
  if (shape.dots) parts.push(svg("path", { d: shape.dots, class: "dots" }));
  return svg("g", { class: shape.gt ? `gt ${kind}` : kind }, parts);
}

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `600 100px ${getComputedStyle(document.body).fontFamily}`;

// Mistakes are named first. Each name takes the first free place at its shape's head or foot, or is left out.
function drawNames(listed, threshold, [left, top, width, height], isLarge) {
  const size = Math.max(width, (height * 4) / 3) * (isLarge ? NAME_SIZES.large : NAME_SIZES.small);
  const line = 1.35 * size;
  const taken = [];
  const names = [];
  const named = NAMED_FIRST.filter(isSwitchedOn).flatMap((wanted) =>
    listed.filter(([, kind]) => kind === wanted).sort(([a], [b]) => b.score - a.score),
  );
  for (const [shape, kind] of named) {
    if (!isLarge && names.length === MOST_NAMES) break;
    const name = nameOf(shape, threshold);
    const length = (ruler.measureText(name).width / 100 + 0.4) * size;
    const [x0, y0, , y1] = shape.bounds;
    const x = Math.max(left, Math.min(x0, left + width - length));
    const y = (shape.gt ? [y1, y1 - line] : [y0 - line, y0])
      .map((wanted) => Math.max(top, Math.min(wanted, top + height - line)))
      .find((y) => taken.every((other) => Math.abs(other.y - y) >= line || other.end <= x || other.x >= x + length));
    if (y === undefined) continue;
    taken.push({ x, y, end: x + length });
    names.push(svg("text", { x: x + 0.2 * size, y: y + size, class: kind, "font-size": size }, [name]));
  }
  return names;
}

function cropCaption([first, second], threshold) {
  const found = first.score === null ? "never found" : `found at ${scoreText(first.score, threshold(first))}`;
  if (first.gt) return `${data.classes[first.class]}, ${found}`;
  return nameOf(first, threshold) + (second && second.class !== first.class ? `, labelled ${data.classes[second.class]}` : "");
}

class Picture {
  constructor(picture, gallery) {
    Object.assign(this, picture, { gallery, isLarge: false });
    picture.views.forEach((view, index) => view.forEach((shape) => (shape.class = data.models[index].classes[shape.class])));
    const [x, y, width, height] = picture.window;
    const area = { x, y, width, height };
    this.layers = picture.views.map(() => svg("g"));
    this.tallies = picture.views.map(() => html("span", { class: "tally" }));
    const views = this.layers.map((layer, index) => {
      const ground = picture.photo ? svg("image", { ...area, href: picture.photo, preserveAspectRatio: "none" }) : svg("rect", area);
      const drawing = svg("svg", { viewBox: picture.window.join(" ") }, [ground, layer]);
      drawing.addEventListener("click", () => this.enlarge(!this.isLarge));
      return html("div", {}, [drawing, this.tallies[index]]);
    });
    const parts = [html("div", { class: "views" }, views), html("figcaption", {}, [picture.file])];
    if (picture.note) parts.splice(1, 0, html("b", {}, [picture.note]));
    if (picture.lacksFile) parts.push(html("em", {}, ["The file is missing, unreadable or outside the folder."]));
    this.node = html("figure", { tabindex: 0, "data-image": picture.id }, parts);
    this.node.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      this.enlarge(!this.isLarge);
    });
  }

  enlarge(isLarge) {
    this.isLarge = isLarge;
    this.node.classList.toggle("large", isLarge);
    this.draw();
    const views = this.node.firstChild;
    views.scrollLeft = (views.scrollWidth - views.clientWidth) / 2;
    this.node.scrollIntoView({ block: "nearest" });
  }

  // A function from a shape to its threshold. A label error is shown wherever the slider stands.
  threshold(index) {
    if (this.gallery.counts?.kind) return () => -Infinity;
    const { model, threshold } = sliders[index];
    return (shape) => Math.max(threshold(), model.floors?.[shape.class] ?? -Infinity);
  }

  listed(index) {
    const threshold = this.threshold(index);
    const all = this.views[index].map((shape) => [shape, kindAt(shape, threshold(shape))]);
    if (!this.isCrop) return all.filter(([shape, kind]) => kind && isChosen(shape.class));
    const { counts } = this.gallery;
    if (counts.kind) return all.some(([shape]) => isChosen(shape.class)) ? all : [];
    const [first, kind] = all[0];
    return (kind === "fp" || kind === "miss") && (isChosen(first.class) || isChosen(counts.with)) ? all : [];
  }

  draw() {
    this.layers.forEach((layer, index) => {
      const listed = this.listed(index);
      const threshold = this.threshold(index);
      const tally = (wanted) => count(listed.filter(([, kind]) => kind === wanted).length);
      const name = data.models[index].name;
      layer.replaceChildren();
      for (const [shape, kind] of listed.reverse()) layer.append(drawShape(shape, kind, threshold));
      if (!this.isCrop && isSwitchedOn("names")) layer.append(...drawNames(listed, threshold, this.window, this.isLarge));
      this.tallies[index].textContent = this.isCrop
        ? cropCaption(this.views[0], threshold)
        : `${name ? name + ": " : ""}${tally("tp")} found · ${tally("fp")} false · ${tally("miss")} missed`;
    });
  }
}

// A button that opens and closes a long gallery or list. On paper everything is open.
class Fold {
  constructor(first) {
    Object.assign(this, { first, isOpen: false, button: html("button", { type: "button", class: "more" }) });
    this.button.addEventListener("click", () => {
      this.isOpen = !this.isOpen;
      update();
    });
  }

  shown(items) {
    this.button.hidden = items.length <= this.first;
    this.button.textContent = this.isOpen ? "Show fewer" : `Show ${count(items.length - this.first)} more`;
    return this.isOpen || isPrinting ? items : items.slice(0, this.first);
  }
}

const chosenLabelErrors = () => data.labelErrors.rows.filter((row) => row.classes.some(isChosen));

class LabelErrorList {
  constructor(node) {
    const { csv } = data.labelErrors;
    this.body = node.querySelector("tbody");
    this.fold = new Fold(FIRST_LISTED);
    node.append(this.fold.button);
    document.getElementById("save-csv").href = URL.createObjectURL(new Blob([csv], { type: "text/csv" }));
    const copy = document.getElementById("copy-csv");
    copy.addEventListener("click", async () => {
      try {
        await navigator.clipboard.writeText(csv);
        copy.textContent = "Copied";
      } catch {
        copy.textContent = "The browser refused to copy";
      }
    });
  }

  show() {
    const text = (cell) => (typeof cell === "number" ? scoreText(cell, -Infinity) : (cell ?? "–"));
    const rows = this.fold.shown(chosenLabelErrors());
    const key = `${classFilter.value} ${rows.length}`;
    if (key === this.shownKey) return;
    this.shownKey = key;
    this.body.replaceChildren();
    for (const { cells } of rows) this.body.append(html("tr", {}, cells.map((cell) => html("td", {}, [text(cell)]))));
  }
}

class Gallery {
  constructor(node) {
    this.counts = data.counts[node.id];
    this.counter = document.getElementById(`count-${node.id}`);
    this.pictures = data.galleries[node.id].map((picture) => new Picture(picture, this));
    this.fold = new Fold(FIRST_SHOWN);
    this.empty = html("p", {}, ["None of the report's pictures fits this score and class."]);
    node.append(...this.pictures.map((picture) => picture.node));
    node.after(this.empty, this.fold.button);
    if (data.leftOut[node.id]) {
      const reason = `to keep the report within ${data.maxMb} MB. Raise --report-mb, or max_mb.`;
      node.before(html("p", { class: "left-out" }, [`${count(data.leftOut[node.id])} picture(s) were left out ${reason}`]));
    }
  }

  // How many such mistakes there are at this score and class, pictured or not.
  total() {
    if (this.counts.kind) return chosenLabelErrors().filter(({ cells }) => cells[0] === this.counts.kind).length;
    if (this.counts.misses) {
      const { tp, gts } = totalsOf(sliders[0]);
      return gts - tp;
    }
    const chosen = Object.entries(this.counts.tally).filter(([own]) => isChosen(Number(own)) || isChosen(this.counts.with));
    return chosen.flatMap(([, steps]) => steps.slice(sliders[0].input.value)).reduce((a, b) => a + b, 0);
  }

  show() {
    const fitting = this.pictures.filter((picture) => picture.views.some((_, index) => picture.listed(index).length));
    const shown = this.fold.shown(fitting);
    for (const picture of this.pictures) picture.node.hidden = !shown.includes(picture);
    for (const picture of shown) picture.draw();
    const total = this.counts && this.total();
    const pictured = fitting.length < total ? `, of which ${count(fitting.length)} pictured` : "";
    if (this.counts) this.counter.textContent = `${count(total)} case${total === 1 ? "" : "s"}${pictured}`;
    this.empty.hidden = fitting.length > 0 || !this.pictures.length || Boolean(this.counts);
  }
}

const galleries = [...document.querySelectorAll(".gallery")].map((node) => new Gallery(node));
const labelErrorList = data.labelErrors && new LabelErrorList(document.getElementById("label-errors"));

function update() {
  for (const box of document.querySelectorAll("#kinds input")) document.body.classList.toggle(`no-${box.value}`, !box.checked);
  for (const row of document.querySelectorAll("tr[data-class]")) row.hidden = !isChosen(Number(row.dataset.class));
  sliders.forEach(showTotals);
  for (const gallery of galleries) gallery.show();
  labelErrorList?.show();
}

function setPrinting(value) {
  isPrinting = value;
  update();
}

const byName = [...data.classes.entries()].sort(([, a], [, b]) => a.localeCompare(b, "en", { numeric: true }));
for (const [value, name] of byName) classFilter.append(html("option", { value }, [name]));
document.getElementById("kinds").hidden = !galleries.length;
document.getElementById("controls").hidden = !sliders.length;
document.getElementById("controls").addEventListener("input", update);
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  for (const picture of galleries.flatMap((gallery) => gallery.pictures)) if (picture.isLarge) picture.enlarge(false);
});
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
update();
