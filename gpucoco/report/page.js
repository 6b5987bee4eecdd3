// Draws the pictures and runs the controls. Names reach the page only as text nodes.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const classFilter = document.getElementById("class");
const FIRST_SHOWN = 8; // A gallery shows so many pictures until it is opened.
const MOST_NAMES = 12; // A picture with more shapes names them only once it is enlarged.
const count = (number) => number.toLocaleString("en");
const rate = (part, whole) => (whole ? (part / whole).toFixed(3) : "–");
const short = (score) => String(Number(score.toPrecision(3)));
const isChosen = (position) => classFilter.value === "-1" || Number(classFilter.value) === position;

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(child);
  return node;
}
const html = (tag, attributes = {}, children = []) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, children = []) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Each model has a slider, whose positions are the thresholds at which its counts were taken.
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

function showTotals({ model, input, value, totals, threshold }) {
  const sum = (read) => data.classes.reduce((total, _, position) => total + (isChosen(position) ? read(position) : 0), 0);
  const tp = sum((position) => model.tp[position][input.value]);
  const fp = sum((position) => model.fp[position][input.value]);
  const gts = sum((position) => model.gts[position]);
  value.textContent = short(threshold());
  input.setAttribute("aria-valuetext", value.textContent);
  totals.textContent =
    `${count(tp)} found · ${count(fp)} false · ${count(gts - tp)} missed · ` +
    `precision ${rate(tp, tp + fp)} · recall ${rate(tp, gts)} · F1 ${rate(2 * tp, tp + fp + gts)}`;
}

// A GT's score is that of the detection which finds it, or null. A detection below the threshold has no kind.
function kindAt(shape, threshold) {
  const reaches = shape.score !== null && shape.score >= threshold;
  if (!shape.gt) return reaches ? shape.kind : null;
  return shape.kind ?? (reaches ? "found" : "miss");
}

function drawShape(shape, kind, [left, top, width, height], withName) {
  const name = data.classes[shape.class] + (shape.gt ? "" : ` ${shape.score.toFixed(2)}`);
  const parts = [svg("title", {}, [name]), svg("path", { d: shape.path, class: shape.filled ? "filled" : "" })];
  if (shape.dots) parts.push(svg("path", { d: shape.dots, class: "dots" }));
  if (withName) {
    // A GT is named at its foot and a detection at its head, so that the names of a pair do not collide.
    const line = Math.max(width, (height * 4) / 3) / 24;
    const [x0, y0, x1, y1] = shape.bounds;
    const atRight = x0 > left + 0.7 * width;
    const x = atRight ? Math.min(x1, left + width) : Math.max(x0, left);
    const y = Math.min(Math.max(shape.gt ? y1 + line : y0 - line / 4, top + line), top + height - line / 4);
    parts.push(svg("text", { x, y, "text-anchor": atRight ? "end" : "start" }, [name]));
  }
  return svg("g", { class: shape.gt ? `gt ${kind}` : kind }, parts);
}

class Picture {
  constructor(picture) {
    Object.assign(this, picture);
    const [x, y, width, height] = picture.window;
    const area = { x, y, width, height };
    this.layers = picture.views.map(() => svg("g"));
    this.tallies = picture.views.map(() => html("span", { class: "tally" }));
    const views = this.layers.map((layer, index) => {
      const ground = picture.photo ? svg("image", { ...area, href: picture.photo, preserveAspectRatio: "none" }) : svg("rect", area);
      const style = `--unit: ${Math.max(width, (height * 4) / 3) / 400}px`;
      return html("div", {}, [svg("svg", { viewBox: picture.window.join(" "), style }, [ground, layer]), this.tallies[index]]);
    });
    const caption = html("figcaption", {}, [picture.file]);
    this.node = html("figure", { tabindex: 0, "data-image": picture.id }, [html("div", { class: "views" }, views), caption]);
    const enlarge = () => this.node.classList.toggle("large");
    this.node.addEventListener("click", enlarge);
    this.node.addEventListener("keydown", (event) => event.key === "Enter" && enlarge());
  }

  // A crop is about its first shape, and belongs to the classes of all its shapes.
  listed(index) {
    const threshold = sliders[index].threshold();
    const all = this.views[index].map((shape) => [shape, kindAt(shape, threshold)]);
    if (!this.caption) return all.filter(([shape, kind]) => kind && isChosen(shape.class));
    const isMistake = all[0][1] === "fp" || all[0][1] === "miss";
    return isMistake && all.some(([shape]) => isChosen(shape.class)) ? all : [];
  }

  draw() {
    this.layers.forEach((layer, index) => {
      const listed = this.listed(index);
      const tally = (wanted) => count(listed.filter(([, kind]) => kind === wanted).length);
      const name = data.models[index].name;
      layer.replaceChildren();
      layer.classList.toggle("crowded", listed.filter(([, kind]) => kind !== "found").length > MOST_NAMES);
      for (const [shape, kind] of listed.reverse()) layer.append(drawShape(shape, kind, this.window, !this.caption));
      this.tallies[index].textContent =
        this.caption ?? `${name ? name + ": " : ""}${tally("tp")} found · ${tally("fp")} false · ${tally("miss")} missed`;
    });
  }
}

const galleries = [...document.querySelectorAll(".gallery")].map((node) => {
  const pictures = data.galleries[node.id].map((picture) => new Picture(picture));
  const gallery = { pictures, isOpen: false, more: html("button", { type: "button" }), empty: html("p") };
  gallery.empty.textContent = "None of the report's pictures fits this score and class.";
  gallery.more.addEventListener("click", () => {
    gallery.isOpen = !gallery.isOpen;
    update();
  });
  node.append(...pictures.map((picture) => picture.node));
  node.after(gallery.empty, gallery.more);
  return gallery;
});

function showGallery({ pictures, isOpen, more, empty }) {
  const fitting = pictures.filter((picture) => picture.views.some((_, index) => picture.listed(index).length));
  const shown = isOpen ? fitting : fitting.slice(0, FIRST_SHOWN);
  for (const picture of pictures) picture.node.hidden = !shown.includes(picture);
  for (const picture of shown) picture.draw();
  empty.hidden = fitting.length > 0;
  more.hidden = fitting.length <= FIRST_SHOWN;
  more.textContent = isOpen ? "Show fewer" : `Show ${fitting.length - FIRST_SHOWN} more`;
}

function update() {
  for (const box of document.querySelectorAll("#kinds input")) document.body.classList.toggle(`no-${box.value}`, !box.checked);
  for (const row of document.querySelectorAll("tr[data-class]")) row.hidden = !isChosen(Number(row.dataset.class));
  sliders.forEach(showTotals);
  galleries.forEach(showGallery);
}

const byName = [...data.classes.entries()].sort(([, a], [, b]) => a.localeCompare(b, "en", { numeric: true }));
for (const [value, name] of byName) classFilter.append(html("option", { value }, [name]));
document.getElementById("kinds").hidden = !galleries.length;
document.getElementById("controls").hidden = !sliders.length;
document.getElementById("controls").addEventListener("input", update);
update();
