// The controls, the fragment that keeps them, and the panels that they drive.
"use strict";

const $ = id => document.getElementById(id);
const range = (n, f = k => k) => Array.from({length: n}, (_, k) => f(k));
const big = new Intl.NumberFormat("en").format;
const say = (id, ...lines) => { $(id).textContent = lines.join("\n"); };
const MOST = 2 ** 20, USUAL_STRIDE = 64;

// ---- Settings. A slider has [default, least, most]; a menu has its choices, the default first.

const SLIDERS = {
  context: [256, 16, MOST], window: [8, 1, 4096], sinks: [4, 0, 64], depth: [8, 1, 128],
  stride: [0, 0, 4096], position: [255, 0, MOST - 1], trained: [128, 16, MOST],
  streamed: [DATA.loss.tokens.at(-1), DATA.loss.tokens[0], DATA.loss.tokens.at(-1)],
  needle: [30, 0, DATA.needle.context - 1], place: [5, 1, DATA.retrieval.lengths[0].positions.length],
};
const MENUS = {
  top: ["none", "full", "ssm(0.9)", "ssm(0.99)"], keep: ["on", "off"], keys: Object.keys(DATA.loss.sinks).reverse(),
  pairs: DATA.retrieval.lengths.map(length => String(length.pairs)).reverse(),
};
const DEFAULTS = Object.fromEntries(Object.entries({...SLIDERS, ...MENUS}).map(([key, x]) => [key, x[0]]));
const state = {...DEFAULTS};
const limits = (key, s = state) => key === "position" ? [0, s.context - 1] : SLIDERS[key].slice(1);

/** The values that a slider stops at: evenly spaced, or eight to each doubling. */
function stops(key) {
  const [lo, hi] = limits(key), even = Math.min(hi - lo, 512);
  if (key === "streamed") return DATA.loss.tokens;
  if (hi <= 128 || key === "position") return range(even + 1, k => lo + Math.round(k * (hi - lo) / even));
  return [...new Set(range(162, k => clamp(k && Math.round(2 ** ((k - 1) / 8)), lo, hi)))];
}
const nearest = (list, x) => list.reduce((best, y, k) => Math.abs(y - x) < Math.abs(list[best] - x) ? k : best, 0);

function readFragment() {
  const given = [...new URLSearchParams(location.hash.slice(1))], found = {...DEFAULTS};
  for (const [key, text] of given) found[key] = Object.hasOwn(SLIDERS, key) ? Number(text) : text;
  const fits = ([key, text]) => Object.hasOwn(MENUS, key) ? MENUS[key].includes(text)
    : Object.hasOwn(SLIDERS, key) && /^\d+$/.test(text) && found[key] === clamp(found[key], ...limits(key, found))
      && (key !== "streamed" || stops(key).includes(found[key]));
  const bad = given.find((pair, k) => !fits(pair) || given.findIndex(([key]) => key === pair[0]) < k);
  if (!given.some(([key]) => key === "position")) found.position = found.context - 1;
  Object.assign(state, bad ? DEFAULTS : found);
  say("message", bad ? `This link's “${bad.join("=").slice(0, 60)}” is unknown, repeated or out of range, so these are the defaults.` : "");
  clearTimeout(writing);
  draw();
}

let writing;  // browsers limit how often the address may change, so a drag writes when it pauses
function writeFragment() {
  const usual = {...DEFAULTS, position: state.context - 1};
  const changed = Object.entries(state).filter(([key, value]) => value !== usual[key]);
  history.replaceState(null, "", "#" + changed.map(pair => pair.join("=")).join("&"));
}

function set(key, value) {
  const atEnd = state.position === state.context - 1;
  if (key === "streamed") value = stops(key)[nearest(stops(key), value)];
  state[key] = key in SLIDERS ? clamp(Math.round(value), ...limits(key)) : value;
  if (key === "context" && (atEnd || state.position >= state.context)) state.position = state.context - 1;
  say("message");
  clearTimeout(writing);
  writing = setTimeout(writeFragment, 100);
  draw();
}

// ---- Drawing

let palette;
const short = x => x >= 1e4 || (x > 0 && x < 1e-3) ? x.toExponential().replace(/(\.\d)\d*/, "$1").replace("+", "") : big(x);

function ticks({lo, hi, log, whole}, count) {
  if (hi < lo) [lo, hi] = [hi, lo];
  if (log) {
    const first = Math.ceil(Math.log10(lo)), decades = Math.floor(Math.log10(hi)) - first;
    const step = Math.max(1, Math.ceil(decades / count));
    return range(Math.floor(decades / step) + 1, k => Number(`1e${first + k * step}`));
  }
  const unit = 10 ** Math.floor(Math.log10((hi - lo) / count));
  const step = Math.max(whole ? 1 : 0, unit * [1, 2, 5, 10].find(m => unit * m * count >= hi - lo));
  return range(multiples(lo, hi, step), k => (Math.ceil(lo / step) + k) * step);
}

/** Clear a canvas and draw its axes, each {label, lo, hi}. The pens that come back take data units. */
function chart(id, x, y) {
  const canvas = $(id), pen = canvas.getContext("2d"), {width, height} = canvas.size, dots = devicePixelRatio;
  const left = 54, right = width - 16, top = 10, bottom = height - 38;
  const share = ({lo, hi, log}, v) => log ? Math.log(v / lo) / Math.log(hi / lo) : (v - lo) / (hi - lo);
  const X = v => left + (right - left) * share(x, v), Y = v => bottom - (bottom - top) * share(y, v);
  canvas.dataAt = (px, py) => [x.lo + (x.hi - x.lo) * (px - left) / (right - left), y.lo + (y.hi - y.lo) * (bottom - py) / (bottom - top)];
  pen.reset();
  pen.scale(dots, dots);
  Object.assign(pen, {font: "12px system-ui, sans-serif", textBaseline: "middle", imageSmoothingEnabled: false});
  const write = (text, px, py, align, colour = "soft") => {
    Object.assign(pen, {fillStyle: palette[colour], textAlign: align}).fillText(text, px, py);
  };
  const line = (points, colour, dash = [], lineWidth = 2) => {
    Object.assign(pen, {strokeStyle: palette[colour], lineWidth}).setLineDash(dash);
    pen.beginPath();
    for (const [u, v] of points) pen.lineTo(X(u), Y(v));
    pen.stroke();
  };
  for (const v of ticks(x, width / 90)) write(short(v), X(v), bottom + 11, "center");
  for (const v of y.names ? range(y.names.length) : ticks(y, 5)) {
    write(y.names?.[v] ?? short(v), left - 5, Y(v), "right");
    if (!y.whole) line([[x.lo, v], [x.hi, v]], "rule", [], 1);
  }
  write(x.label, (left + right) / 2, height - 8, "center");
  pen.rotate(-Math.PI / 2);
  write(y.label, -(top + bottom) / 2, 7, "center");
  pen.rotate(Math.PI / 2);
  pen.beginPath();
  pen.rect(left - 2, top - 2, right - left + 4, bottom - top + 4);
  pen.clip();
  const upright = u => line([[u, y.lo], [u, y.hi]], "ink", [], 1);
  const level = (v, text) => {
    line([[x.lo, v], [x.hi, v]], "soft", [2, 3], 1);
    write(text, left + 4, Y(v) - 8, "left");
  };
  const shade = (lo, hi) => {
    Object.assign(pen, {fillStyle: palette.blind + "80"}).fillRect(X(lo), top, X(hi) - X(lo), bottom - top);
  };
  /** Rows from the top. paint(row, lo, hi) gives the colour of positions lo..hi, or none. */
  const raster = (rows, n, paint) => {
    const columns = clamp(Math.floor((right - left) / 2), 1, n), image = new ImageData(columns, rows);
    const pixels = new Uint32Array(image.data.buffer), start = c => Math.floor(c * n / columns);
    for (let row = 0; row < rows; row++) {
      for (let c = 0; c < columns; c++) pixels[row * columns + c] = palette.packed[paint(row, start(c), start(c + 1) - 1)];
    }
    const sheet = new OffscreenCanvas(columns, rows);
    sheet.getContext("2d").putImageData(image, 0, 0);
    pen.drawImage(sheet, left, top, right - left, bottom - top);
  };
  /** Text in the middle of lo..hi, if it fits there. */
  const caption = (lo, hi, text) => {
    pen.font = "16px system-ui, sans-serif";
    if (pen.measureText(text).width + 12 < X(hi) - X(lo)) write(text, X((lo + hi) / 2), (top + bottom) / 2, "center", "ink");
  };
  return {line, upright, level, shade, raster, caption};
}

const positions = (label, n) => ({label, lo: -0.5, hi: n - 0.5, whole: true});
const ACCURACY = {label: "accuracy", lo: 0, hi: 1.03};

function listed(intervals) {
  const words = [];
  for (const [lo, hi] of intervals) {
    if (words.push(`[${lo}, ${hi}]`) > 4) return `${words.slice(0, 4).join(" ")} …`;
  }
  return words.join(" ") || "nothing";
}

// ---- The panels. Each takes the state, with its window layer and that layer's strided twin.

const blindNow = ({layer, depth, position, top}) => top === "none" ? band(layer, depth, position) : [];
const closes = depth => depth ? `at depth ${big(depth)}` : "at no depth";
const reaches = (intervals, j) => intervals.some(([lo, hi]) => lo <= j && j <= hi) ? "can reach the output" : "blind";

function bandPanel(s) {
  const {layer, depth, context: n, position: i, top} = s, topped = top !== "none", rows = Math.min(n, 136);
  const mask = chart("mask", positions("key, in one layer's mask", n), {...positions("query", n), lo: n - 0.5, hi: -0.5});
  mask.raster(rows, n, (row, lo, hi) => {
    const first = Math.floor(row * n / rows), last = Math.floor((row + 1) * n / rows) - 1;
    if (lo > last) return null;
    if (lo < layer.sinks) return "sink";
    if (hi > first - layer.w) return "window";
    return layer.stride && multiples(lo, hi, layer.stride) ? "stride" : null;
  });
  mask.line([[-0.5, i], [n, i]], "ink", [], 1);

  const layers = depth + topped;
  const cone = chart("cone", positions("input position", n), {label: "input to layer", lo: 0.5, hi: layers + 0.5, whole: true});
  cone.raster(layers, n, (row, lo, hi) => {
    const hops = row + 1 - topped, last = Math.min(hi, i);
    if (lo > i) return null;
    if (hops && lo < layer.sinks) return "sink";
    if (last >= edge(layer, hops, i)) return "window";
    if (hops && blindCount(layer, hops, i, lo, last) <= last - lo) return "stride";
    return topped ? top.split("(")[0] : "blind";
  });
  cone.upright(i);

  const width = topped ? 0 : blindCount(layer, depth, i);
  if (!layer.stride) cone.caption(layer.sinks, layer.sinks + width, `${big(width)} blind inputs`);
  say("bandText", `Output ${i} can be reached from ${listed(support(blindNow(s), i))}.`,
    `It is blind to ${listed(blindNow(s))}: a band of width ${big(width)}.`,
    `These windows alone close the band ${closes(closingDepth(layer, i))}.`);
  const stack = `window(${layer.w}, sinks=${layer.sinks}${layer.stride ? `, stride=${layer.stride}` : ""})*${depth}`;
  const flags = `--stack "${stack}${topped ? `, ${top}` : ""}" --context ${n} --position ${i}`;
  say("command", `python reachable.py ${flags}`, `python closure.py ${flags}`);
}

function kernelPanel({top, position, context}) {
  if (($("kernelPart").hidden = !top.startsWith("ssm"))) return;
  const a = Number(top.slice(4, -1)), far = position * Math.log10(a);
  const kernel = chart("kernel", {label: "distance from the output", lo: 1, hi: context, log: true}, {label: "weight", lo: 1e-20, hi: 1, log: true});
  const lost = Object.entries({bfloat16: 7, float32: 23, float64: 52}).map(([name, bits]) => {
    kernel.level(2 ** -bits, name);
    return `${name} from ${big(Math.floor(-bits / Math.log2(a)) + 1)}`;
  });
  kernel.line(range(200, k => context ** (k / 199)).map(d => [d, Math.max(a ** d, 1e-30)]), "ssm");
  say("kernelText", `Input 0 weighs ${(10 ** (far - Math.floor(far))).toFixed(2)}e${Math.floor(far)}.`,
    `By distance, a weight is lost in ${lost.join(", ")}.`);
}

function wallPanel({layer, sparse, depth, context, top}) {
  const kinds = {full: FULL, stride: sparse, window: {...layer, stride: 0}}, total = {};
  for (const [id, label, hi] of [["scores", "attention scores", 1e14], ["cached", "keys cached", 1e9]]) {
    const wall = chart(id, {label: "context", lo: 16, hi: MOST, log: true}, {label, lo: 1, hi, log: true});
    for (const [colour, kind] of Object.entries(kinds)) {
      wall.line(range(65, k => Math.round(2 ** (4 + k / 4))).map(n => [n, depth * price(kind, n)[id]]), colour);
    }
    wall.upright(context);
    total[id] = depth * price(layer, context)[id] + (top === "full" ? price(FULL, context)[id] : 0);
  }
  const row = (name, {scores, cached}, times = depth) => `${name}: ${big(times * scores)} scores, ${big(times * cached)} keys.`;
  say("wallText", row(`Your stack at ${big(context)}`, total, 1), row("Full in every layer", price(FULL, context)),
    row(`Sparse, stride ${sparse.stride}`, price(sparse, context)), row("Window", price(kinds.window, context)));
}

function lossPanel({keys, keep, streamed}) {
  const {tokens, full, sinks, window} = DATA.loss, upTo = tokens.indexOf(streamed) + 1;
  const [chosen, other] = keep === "on" ? [sinks, window] : [window, sinks], colour = x => x === sinks ? "sink" : "window";
  const hi = Math.ceil(Math.max(...Object.values(window).flat()));
  const loss = chart("loss", {label: "tokens streamed", lo: 0, hi: tokens.at(-1)}, {label: "loss, nats a token", lo: 0, hi});
  const points = curve => range(upTo, k => [[tokens[k] - tokens[0], curve[k]], [tokens[k], curve[k]]]).flat();
  loss.line(points(other[keys]), colour(other), [2, 3], 1);
  loss.line(points(full), "full");
  loss.line(points(chosen[keys]), colour(chosen));
  loss.upright(streamed);
  say("lossText", `After ${big(streamed)} tokens, with ${keys} keys and the sinks ${keep}, the loss is `
    + `${chosen[keys][upTo - 1].toFixed(2)}. With full attention it is ${full[upTo - 1].toFixed(2)}.`);
}

function sparsePanel({layer, sparse, depth, context: n, position: i}) {
  const links = chart("links", positions(`keys that output ${i} reads in one layer`, n),
    {label: "", lo: -0.5, hi: 2.5, whole: true, names: ["strided", "global", "local"]});
  links.raster(9, n, (row, lo, hi) => lo > i ? null : row === 1 && hi > i - layer.w ? "window"
    : row === 4 && lo < layer.sinks ? "sink" : row === 7 && multiples(lo, Math.min(hi, i), sparse.stride) ? "stride" : row % 3 === 1 && "rule");
  const kinds = {window: {w: layer.w, sinks: 0, stride: 0}, sink: {...layer, stride: 0}, stride: sparse};
  const depths = Object.values(kinds).map(kind => closingDepth(kind, i)), hi = 2 * Math.max(depth, 5, ...depths);
  const closing = chart("closing", {label: "depth", lo: 1, hi, log: true}, {label: "blind inputs", lo: 0, hi: i + 1});
  const tried = range(150, k => Math.round(hi ** (k / 149)));
  for (const [colour, kind] of Object.entries(kinds)) closing.line(tried.map(d => [d, blindCount(kind, d, i)]), colour);
  closing.upright(depth);
  say("sparseText", `Local links close the band ${closes(depths[0])}.`, `With ${layer.sinks} global tokens: ${closes(depths[1])}.`,
    `With a stride of ${sparse.stride} too${layer.stride ? "" : " (yours is 0, for none)"}: ${closes(depths[2])}.`);
}

function ropePanel(s) {
  const {context: n, trained} = s, scale = Math.max(1, n / trained), hi = Math.max(n, trained);
  const rope = chart("rope", {label: "position", lo: 0, hi}, {label: "angle, radians", lo: 0, hi: 1.15 * slowestAngle(hi)});
  rope.level(slowestAngle(trained), "largest in training");
  rope.line([[0, 0], [n, slowestAngle(n)]], "ink");
  rope.line([[0, 0], [n, slowestAngle(n / scale)]], "ink", [7, 5]);
  const [plain, squeezed] = [n, n / scale].map(p => slowestAngle(p).toPrecision(3));
  say("ropeText", scale > 1 ? `At ${big(n)} the angle is ${plain}; with positions divided by ${big(scale)}, it is ${squeezed}.`
    : "The context is within the trained length, so nothing needs scaling.",
    `Either way, output ${s.position} is blind to ${listed(blindNow(s))}.`);
}

function needlePanel({needle}) {
  const {tops, context, chance} = DATA.needle, [sinks, cone] = Object.values(tops)[0].support;
  const trained = chart("trainedNeedle", positions("position of the needle", context), ACCURACY);
  trained.shade(sinks[1] + 0.5, cone[0] - 0.5);
  trained.level(chance, "");
  say("needleText", ...Object.entries(tops).map(([top, {accuracy, support}]) => {
    trained.line(accuracy.map((y, j) => [j, y]), top.split("(")[0], top === "ssm(0.9)" ? [4, 3] : [], top === "full" ? 6 : 2);
    return `+ ${top}: ${reaches(support, needle)}; accuracy ${accuracy[needle].toFixed(2)}.`;
  }));
  trained.upright(needle);
}

const listLength = () => DATA.retrieval.lengths.find(length => String(length.pairs) === state.pairs);

function retrievalPanel({place}) {
  const {context, positions: at, stacks} = listLength(), k = place - 1;
  const found = chart("retrieval", positions("position of the value asked for", context), ACCURACY);
  const [sinks, cone] = Object.values(stacks).at(-1).support;
  if (cone) found.shade(sinks[1] + 0.5, cone[0] - 0.5);
  say("retrievalText", ...Object.entries(stacks).map(([stack, {accuracy, low, high, support}]) => {
    const colour = stack.match(/^[a-z]+/)[0];
    found.line(at.map((j, p) => [j, accuracy[p]]), colour);
    at.forEach((j, p) => found.line([[j, low[p]], [j, high[p]]], colour, [], 1));
    return `${stack}: position ${at[k]} ${reaches(support, at[k]).replace("blind", "is blind")}; accuracy `
      + `${accuracy[k].toFixed(2)} (${low[k].toFixed(2)} to ${high[k].toFixed(2)}).`;
  }));
  found.upright(at[k]);
}

function draw() {
  for (const key in MENUS) $(key).value = state[key];
  for (const key in SLIDERS) {
    const list = stops(key), [min, max] = limits(key);
    Object.assign($(`${key}Number`), {min, max, value: state[key]});
    Object.assign($(key), {max: list.length - 1, value: nearest(list, state[key]), ariaValueText: state[key]});
  }
  const layer = {w: state.window, sinks: state.sinks, stride: state.stride};
  const s = {...state, layer, sparse: {...layer, stride: layer.stride || USUAL_STRIDE}};
  for (const panel of [bandPanel, kernelPanel, wallPanel, lossPanel, sparsePanel, ropePanel, needlePanel, retrievalPanel]) panel(s);
}

/** Read the colours and the canvases' sizes, which change only with the theme or the window. */
function restyle() {
  const style = getComputedStyle(document.body), names = "ink soft rule blind window sink full stride ssm".split(" ");
  palette = Object.fromEntries(names.map(name => [name, style.getPropertyValue(`--${name}`).trim()]));
  palette.packed = Object.fromEntries(names.map(x => [x, parseInt("ff" + palette[x].match(/\w\w/g).reverse().join(""), 16)]));
  $("kernelPart").hidden = false;
  for (const canvas of document.querySelectorAll("canvas")) {
    const {width, height} = canvas.size = canvas.getBoundingClientRect();
    Object.assign(canvas, {width: width * devicePixelRatio, height: height * devicePixelRatio, role: "img"});
  }
}

// ---- Wiring

for (const box of document.querySelectorAll("[data-slider]")) {
  const key = box.dataset.slider, name = box.textContent, make = (tag, keys) => Object.assign(document.createElement(tag), keys);
  const label = make("label", {textContent: name}), number = make("input", {type: "number", id: `${key}Number`});
  const slider = make("input", {type: "range", id: key, ariaLabel: name});
  if (key === "streamed") number.step = DATA.loss.tokens[0];
  number.onchange = () => set(key, number.value === "" ? state[key] : Number(number.value));
  slider.oninput = () => set(key, stops(key)[slider.value]);
  label.append(number);
  box.replaceChildren(label, slider);
}
for (const key in MENUS) {
  $(key).append(...MENUS[key].map(choice => new Option(choice)));
  $(key).onchange = () => set(key, $(key).value);
}
for (const canvas of document.querySelectorAll("[data-picks]")) {
  canvas.onpointermove = event => { if (event.buttons === 1) canvas.onclick(event); };
  canvas.onclick = event => {
    const [x, y] = canvas.dataAt(event.offsetX, event.offsetY), key = canvas.dataset.picks;
    set(key, canvas.id === "mask" ? y : key === "place" ? nearest(listLength().positions, x) + 1 : x);
  };
}
for (const name of ["loss", "needle", "retrieval"]) {
  const {model, method, seeds} = DATA[name], seeded = seeds.length ? ` Seeds ${seeds[0]} to ${seeds.at(-1)}.` : "";
  say(`${name}Method`, `Fixed settings, not the controls at the top. Model: ${model}. Method: ${method}.${seeded}`);
}
onhashchange = readFragment;
onresize = matchMedia("(prefers-color-scheme: dark)").onchange = () => { restyle(); draw(); };
restyle();
readFragment();
