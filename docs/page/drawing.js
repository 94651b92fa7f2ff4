// Drawing in an svg, in pixels. A shape's style is a list of the classes in style.css.
"use strict";

const THINNEST = 2;  // pixels: a stretch of tokens is never drawn narrower, so none disappears
const TICK_ROOM = 85;  // pixels across for each label on an axis
const AXIS_HEIGHT = 36;  // of the ticks and the title under a picture
const LINE_HEIGHT = 15;
const LABEL_FONT = "12px system-ui, sans-serif", FINDING_FONT = "600 13px system-ui, sans-serif";
const RULER = document.createElement("canvas").getContext("2d");  // measures text without a layout

class Sheet {
  constructor(figure) {
    const svg = figure.querySelector("svg"), {width, height} = svg.getBoundingClientRect();
    svg.replaceChildren();
    Object.assign(this, {svg, width, height});
  }

  add(tag, style, attributes) {
    const shape = document.createElementNS(this.svg.namespaceURI, tag);
    for (const [name, value] of Object.entries({class: style, ...attributes})) shape.setAttribute(name, value);
    return this.svg.appendChild(shape);
  }

  lines(lines, style) {
    if (lines.length) this.add("path", `line ${style}`, {d: lines.map(points => `M${points.join("L")}`).join("")});
  }

  line(points, style) {
    this.lines([points], style);
  }

  polygons(polygons, style, opacity = 1) {
    const d = polygons.map(points => `M${points.join("L")}Z`).join("");
    if (d) this.add("path", `filled ${style}`, {d, "fill-opacity": opacity});
  }

  /** Intervals of token positions, as boxes from top to bottom. */
  spans(spans, x, top, bottom, style, opacity = 1) {
    const boxes = spans.filter(([lo, hi]) => lo <= hi).map(([lo, hi]) => {
      const spare = Math.max(0, THINNEST - (x(hi + 0.5) - x(lo - 0.5))) / 2;
      const left = x(lo - 0.5) - spare, right = x(hi + 0.5) + spare;
      return [[left, top], [right, top], [right, bottom], [left, bottom]];
    });
    this.polygons(boxes, `crisp ${style}`, opacity);
  }

  dot(cx, cy, r, style) {
    return this.add("circle", style, {cx, cy, r});
  }

  /** Text, moved sideways or narrowed if that is needed to keep it in the picture. */
  text(words, x, y, style = "soft", anchor = "middle") {
    const font = RULER.font = style.includes("finding") ? FINDING_FONT : LABEL_FONT;
    const {width} = RULER.measureText(words), before = {start: 0, middle: 0.5, end: 1}[anchor];
    const left = clamp(x - before * width, 0, this.width - width);
    const narrowed = width > this.width ? {textLength: this.width, lengthAdjust: "spacingAndGlyphs"} : {};
    this.add("text", style, {x: left, y, style: `font: ${font}`, ...narrowed}).textContent = words;
  }

  xAxis(x, y, title, ticks = wholeTicks(x.lo, x.hi, this.width / TICK_ROOM)) {
    this.lines(ticks.map(value => [[x(value), y], [x(value), y + 4]]), "thin soft");
    for (const value of ticks) this.text(count(value), x(value), y + 12);
    this.text(title, (x.from + x.to) / 2, y + 28);
  }

  /** Rules across the picture, each with its label at the left. */
  yAxis(x, y, title, ticks, write = count) {
    this.lines(ticks.map(value => [[x.from, y(value)], [x.to, y(value)]]), "thin rule");
    for (const value of ticks) this.text(write(value), x.from - 5, y(value), "soft", "end");
    this.text(title, 0, LINE_HEIGHT / 2, "soft", "start");
  }
}

/** A function from lo..hi to the pixels from..to, with its inverse. */
function scale(lo, hi, from, to) {
  const pixel = value => from + (to - from) * (value - lo) / (hi - lo);
  const valueAt = at => lo + (hi - lo) * (at - from) / (to - from);
  return Object.assign(pixel, {lo, hi, from, to, valueAt});
}

/** A scale on which each of n tokens has a cell of its own. */
const tokenScale = (n, from, to) => scale(-0.5, n - 0.5, from, to);

/** About that many round numbers in lo..hi, and never more. */
function roundTicks(lo, hi, wanted, leastStep = 0) {
  const unit = 10 ** Math.floor(Math.log10((hi - lo) / wanted));
  const step = Math.max(leastStep, unit * [1, 2, 5, 10].find(times => unit * times * wanted >= hi - lo));
  return range(multiples(lo, hi, step), k => (Math.ceil(lo / step) + k) * step + 0);  // + 0 turns -0 into 0
}

const wholeTicks = (lo, hi, wanted) => roundTicks(lo, hi, wanted, 1);
