// Join the settings to the controls, the figures and the address.
"use strict";

// Each draws its figure, and returns its finding as sentences. It may also return pick(x, y), which
// gives the settings that a point in the picture stands for.
const FIGURES = {
  why: drawWhy, formula: drawFormula, sizes: drawCone, closing: drawCone, decay: drawDecay,
  prices: drawPrices, wall: drawWall, needle: drawNeedle, loss: drawLoss, retrieval: drawRetrieval,
  rope: drawRope,
};
const ADDRESS_DELAY = 100;  // ms. Browsers limit how often the address may change, so a drag waits.

const everyElement = selector => [...document.querySelectorAll(selector)];
const hasControl = (figure, key) => figure.querySelector(`[data-control=${key}]`);
const picks = {};
let settings = DEFAULTS, addressTimer;

function commandsFor(settings) {
  const {layer, depth, topKind, band, n, i} = stackOf(settings);
  const windows = stride => `window(${layer.w}, sinks=${layer.sinks}${stride ? `, stride=${stride}` : ""})*${depth}`;
  let flags = `--context ${n}`;
  if (settings.position !== null) flags += ` --position ${i}`;
  if (settings.rope === "on") flags += ` --rope ${Number(ropeScale(settings).toPrecision(6))}`;
  const command = (script, stack, more = "") => `python ${script}.py --stack "${stack}" ${flags}${more}\n`;
  // closure.py puts each top layer on the stack itself, so it is given the windows alone.
  return command("reachable", windows(layer.stride) + (topKind ? `, ${settings.top}` : ""))
    + command("closure", windows(layer.stride), ` --decay ${settings.top.match(/[\d.]+/) ?? DECAYS[0].a}`)
    + (band.length ? command("reachable", windows(closingStride(layer, depth))) : "");
}

/** Only a sentence that has changed is replaced, so that a screen reader repeats no other. */
function writeFinding(caption, sentences) {
  while (caption.children.length > sentences.length) caption.lastChild.remove();
  sentences.forEach((sentence, k) => {
    const span = caption.children[k] ?? caption.appendChild(element("span"));
    const parts = `${sentence} `.split(/([\d.]+e-\d+)/).map((text, odd) => odd % 2 ? element("data", {}, text) : text);
    if (span.textContent !== `${sentence} `) span.replaceChildren(...parts);
  });
}

function drawFigure(figure, shown = settings) {
  const {finding, pick} = FIGURES[figure.id](figure, shown);
  writeFinding(figure.querySelector("figcaption"), finding);
  for (const entry of figure.querySelectorAll(".key span")) {
    entry.hidden = !figure.querySelector(`svg .${entry.dataset.kind}:not(text)`);
  }
  picks[figure.id] = pick;
}

function show(next) {
  settings = next;
  clearTimeout(addressTimer);
  for (const showIn of controls) showIn(settings);
  for (const figure of figures) drawFigure(figure);
  for (const button of everyElement("[data-resets]")) {
    const key = button.dataset.resets;
    button.hidden = settings[key] === DEFAULTS[key];
    button.querySelector("span")?.replaceChildren(count(settings[key]));
  }
  document.getElementById("commands").textContent = commandsFor(settings);
}

/** Figures share settings, but only the one in use speaks to a screen reader. */
function speakFrom(figure) {
  for (const caption of everyElement("figcaption")) caption.ariaLive = figure.contains(caption) ? "polite" : "off";
}

const settingsText = keys => series(keys.map(key => {
  const value = SETTINGS[key].choices?.[settings[key]] ?? count(settings[key]);
  return `${hasControl(document, key).dataset.name} to ${value}`;
}));

/** Apply the reader's changes. Figures above may change height, so hold this one where it is. */
function change(figure, changes) {
  const top = figure.getBoundingClientRect().top, before = settings;
  speakFrom(figure);
  show(changed(settings, changes));
  const unseen = differing(settings, before).filter(key => key !== "position" && !hasControl(figure, key));
  notify(Object.keys(changes).length > 1 && unseen.length ? `That also sets ${settingsText(unseen)}.` : "");
  scrollBy(0, Math.round(figure.getBoundingClientRect().top - top));
  addressTimer = setTimeout(() => history.replaceState(null, "", fragmentOf(settings)), ADDRESS_DELAY);
}

/** The settings that a point in a figure's picture stands for. */
const pickedIn = (figure, x, y) => Object.fromEntries(
  Object.entries(picks[figure.id](x, y)).map(([key, value]) => [key, nearestAllowed(key, value, settings)]),
);

/** An address names a section, or holds settings. Those lead to the figure that has most of them. */
function openAddress() {
  const section = document.getElementById(location.hash.slice(1));
  const {settings: found, spoiled} = section ? {settings} : readFragment(location.hash);
  speakFrom(document.head);  // from no figure
  show(found);
  const set = section ? [] : differing(found, DEFAULTS);
  const fault = "is unknown, repeated or out of range, so the page shows its defaults";
  notify(set.length ? `This link sets ${settingsText(set)}.` : spoiled && `In this link, ${quoted(spoiled)} ${fault}.`);
  const shown = figure => set.filter(key => hasControl(figure, key)).length;
  const goal = set.length ? figures.reduce((best, figure) => shown(figure) > shown(best) ? figure : best) : section;
  if (goal) scrollBy(0, goal.getBoundingClientRect().top - document.getElementById("notice").offsetHeight);
}

const figures = everyElement("figure"), [why] = figures;
const changeFrom = box => changes => change(box.closest("figure"), changes);
const controls = everyElement("[data-control]").map(box => makeControl(box, changeFrom(box)));
for (const button of everyElement("[data-sets]")) button.onclick = () => changeFrom(button)(settingsOf(button));
for (const button of everyElement("[data-resets]")) {
  button.onclick = () => {
    changeFrom(button)({[button.dataset.resets]: DEFAULTS[button.dataset.resets]});
    button.closest("figure").focus({preventScroll: true});  // the button has gone
  };
}
for (const svg of everyElement("svg.picks")) {
  listenForPicks(svg, (x, y) => {
    const figure = svg.closest("figure"), picked = pickedIn(figure, x, y);
    if (differing(picked, settings).length) change(figure, picked);
  });
}
// Pointing redraws the first figure, and sets nothing.
why.querySelector("svg").onmousemove = ({offsetX}) => drawFigure(why, {...settings, ...pickedIn(why, offsetX)});
why.querySelector("svg").onmouseleave = () => drawFigure(why);
for (const box of everyElement("[data-method]")) box.append(element("p", {}, methodText(DATA[box.dataset.method])));
document.querySelector("#notice button").onclick = () => notify();

// Leaving a field applies its number, which can move a button from under the pointer. So leave it at the click.
const leavesField = event => event.target.closest("button") && document.activeElement.type === "text";
addEventListener("mousedown", event => leavesField(event) && event.preventDefault());
addEventListener("click", event => leavesField(event) && document.activeElement.blur(), {capture: true});
addEventListener("keyup", x => x.key === "Tab" && x.target.closest("figure")?.scrollIntoView({block: "nearest"}));
addEventListener("focusin", ({target}) => speakFrom(target.closest("figure") ?? document.head));
addEventListener("hashchange", openAddress);
addEventListener("resize", () => figures.forEach(figure => drawFigure(figure)));
openAddress();
