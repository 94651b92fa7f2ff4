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

const byId = id => document.getElementById(id);
const everyElement = selector => [...document.querySelectorAll(selector)];
const hasControl = (figure, key) => figure.querySelector(`[data-control=${key}]`);
const picks = {};
const notice = byId("notice");
let settings = DEFAULTS, addressTimer, unpinnedBy;
let section = null;  // that the address names
let unread = "";  // a field's complaint. It outlasts the press that left the field, whatever else that does.

function commandsFor(settings) {
  const {layer, depth, topKind, band, n, i} = stackOf(settings);
  const windows = stride => `window(${layer.w}, sinks=${layer.sinks}${stride ? `, stride=${stride}` : ""})*${depth}`;
  let flags = `--context ${n}`;
  if (settings.position !== null) flags += ` --position ${i}`;
  if (settings.rope === "on") flags += ` --rope ${Number(ropeScale(settings).toPrecision(6))}`;
  const command = (script, stack, more = "") => `python ${script}.py --stack "${stack}" ${flags}${more}\n`;
  const decay = band.length ? ` --decay ${settings.top.match(/[\d.]+/) ?? DECAYS[0].a}` : "";
  const yours = windows(layer.stride) + (topKind ? `, ${settings.top}` : "");
  // closure.py prints the table of prices, which starts from the windows alone. A stride has a row of its own.
  return command("reachable", yours) + command("closure", windows(0), decay) + (layer.stride ? command("closure", yours) : "");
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
  for (const link of everyElement("h2 a, h3 a")) link.href = fragmentOf(settings, link.parentElement);
  byId("commands").textContent = commandsFor(settings);
}

/** Figures share settings, but only the one in use speaks to a screen reader. */
function speakFrom(figure) {
  for (const caption of everyElement("figcaption")) caption.ariaLive = figure.contains(caption) ? "polite" : "off";
}

const settingsText = keys => series(keys.map(key => {
  const value = SETTINGS[key].choices?.[settings[key]] ?? count(settings[key]);
  return `${hasControl(document, key).dataset.name} to ${value}`;
}));

const topOf = thing => thing.getBoundingClientRect().top;
// The mark survives a reload, and is not copied with the address. So it tells the reader's own from a shared link.
const writeAddress = () => history.replaceState({isOwn: true}, "", fragmentOf(settings, section));

/** Show a message at the window's top or bottom, or take it away. */
function notify(news = "", isLow = false) {
  const text = [unread, news].filter(Boolean).join(" ");
  notice.hidden = !text;
  notice.classList.toggle("low", isLow);
  notice.firstChild.textContent = text;
}

/** Figures may change height as they are redrawn, so scroll to keep this thing where it is. */
function holdStill(thing, redraw) {
  const top = topOf(thing);
  redraw();
  if (thing.isConnected) scrollBy(0, Math.round(topOf(thing) - top));
}

/** What a model's button has set that its own figure has no control for. */
function unseenText(figure, before) {
  const unseen = differing(settings, before).filter(key => !hasControl(figure, key));
  return unseen.length ? `That also sets ${settingsText(unseen)}.` : "";
}

/** Apply what the reader did in a control or a picture, and say what else came of it. */
function change(box, changes, complaint) {
  const figure = box.closest("figure"), before = settings;
  speakFrom(figure);
  holdStill(figure, () => show(changed(settings, changes)));

  const news = [];
  if (complaint) unread = complaint;
  if (box.matches("[data-sets]")) news.push(unseenText(figure, before));
  const dropsThePin = "context" in changes && before.position !== null && settings.position === null;
  if (dropsThePin) news.push(`The output is no longer pinned at ${count(before.position)}.`);
  const text = news.filter(Boolean).join(" ");
  const isSameDrag = box === unpinnedBy && settings.position === null;  // whose later steps must not wipe the news of the pin
  if (text || complaint || !isSameDrag) {
    notify(text, topOf(box) < innerHeight / 2);
    unpinnedBy = dropsThePin ? box : null;
  }
  addressTimer = setTimeout(writeAddress, ADDRESS_DELAY);
}

/** Leaving a field applies its number, which must not move what is being pressed. */
function leaveField(pressed) {
  const field = document.activeElement;
  if (field.type === "text" && field !== pressed) holdStill(pressed, () => field.blur());
}

/** Apply any number that is being typed. Returns a function that puts every setting back as it is then. */
function startDrag(box) {
  leaveField(box);
  const kept = settings;
  return () => change(box, Object.fromEntries(differing(kept, settings).map(key => [key, kept[key]])));
}

/** The settings that a point in a figure's picture stands for. */
const pickedIn = (figure, x, y) => Object.fromEntries(
  Object.entries(picks[figure.id](x, y)).map(([key, value]) => [key, nearestAllowed(key, value, settings)]),
);

/** One that names the model, or draws the stride and the added layer; else the one with most of these controls.
 * The first figure's own settings count only if there are no others. */
function figureFor(set) {
  const real = set.filter(key => !hasControl(why, key)), keys = real.length ? real : set;
  if (modelOf(settings)) return byId("sizes");
  if (aloneText(settings)) return byId("closing");
  const shown = figure => keys.filter(key => hasControl(figure, key)).length;
  return figures.reduce((best, figure) => shown(figure) > shown(best) ? figure : best);
}

/** An address names a section, holds settings, or does both. A section alone leaves the settings as they are. */
function openAddress() {
  const [first, ...rest] = location.hash.slice(1).split("&"), isOwn = history.state?.isOwn;
  section = byId(first);
  const fragment = section ? `#${rest.join("&")}` : location.hash;
  const {settings: found, spoiled} = section && !rest.length ? {settings} : readFragment(fragment);
  const isHeading = section && !differing(found, settings).length;  // as when the reader clicks one
  speakFrom(document.head);  // from no figure
  show(found);
  const set = differing(found, DEFAULTS), isLink = set.length && !isHeading && !isOwn;
  const fault = "is unknown, repeated or out of range, so the page shows its defaults";
  notify(isLink ? `This link sets ${settingsText(set)}.` : spoiled && `In this link, ${quoted(spoiled)} ${fault}.`);
  const goal = section ?? (isLink && figureFor(set));
  if (goal && !isOwn) {  // else the browser goes back to where the reader was
    scrollBy(0, topOf(goal) - notice.offsetHeight);
    goal.tabIndex = -1;
    goal.focus({preventScroll: true});
  }
  if (set.length) writeAddress();
}

const figures = everyElement("figure"), why = byId("why");
const controls = everyElement("[data-control]").map(box => makeControl(box, (...what) => change(box, ...what)));
for (const box of everyElement(".number")) dragThumb(box, sliderThumb(box), () => startDrag(box));
const needleChart = byId("needle").querySelector("svg");
const moveNeedle = x => change(needleChart, pickedIn(byId("needle"), x));
dragThumb(needleChart, dotThumb(needleChart, moveNeedle), () => startDrag(needleChart));
for (const button of everyElement("[data-sets]")) button.onclick = () => change(button, settingsOf(button));
for (const button of everyElement("[data-resets]")) {
  button.onclick = () => {
    change(button, {[button.dataset.resets]: DEFAULTS[button.dataset.resets]});
    button.closest("figure").focus({preventScroll: true});  // the button has gone
  };
}
for (const svg of everyElement("svg.picks")) {
  svg.onclick = ({offsetX, offsetY}) => {
    const picked = pickedIn(svg.closest("figure"), offsetX, offsetY);
    if (differing(picked, settings).length) change(svg, picked);
  };
  // A mouse may drag, too. A finger that moves is the browser's, to scroll or zoom with.
  svg.onpointerdown = event => event.button || svg.setPointerCapture(event.pointerId);
  svg.onpointermove = event => event.pointerType === "mouse" && svg.hasPointerCapture(event.pointerId) && svg.onclick(event);
}
// Pointing redraws the first figure, and sets nothing.
const toy = why.querySelector("svg");
toy.onmousemove = ({offsetX}) => drawFigure(why, {...settings, ...pickedIn(why, offsetX)});
toy.onmouseleave = () => drawFigure(why);
for (const box of everyElement("[data-method]")) box.append(element("p", {}, methodText(DATA[box.dataset.method])));
notice.lastChild.onclick = () => notify();

for (const press of ["pointerdown", "keydown"]) addEventListener(press, () => { unread = ""; }, {capture: true});
addEventListener("mousedown", ({target}) => leaveField(target));
addEventListener("keyup", x => x.key === "Tab" && x.target.closest("figure")?.scrollIntoView({block: "nearest"}));
addEventListener("focusin", ({target}) => speakFrom(target.closest("figure") ?? document.head));
// Not hashchange, which waits in a queue: a key or the address's timer could come between a link and its reading.
addEventListener("popstate", openAddress);
addEventListener("resize", () => figures.forEach(figure => drawFigure(figure)));
openAddress();
