// The reader's settings, and the address that keeps them. Links depend on these names and defaults.
"use strict";

const MOST_TOKENS = 2 ** 20;
const LOSS_BINS = DATA.loss.tokens;

// A setting is a whole number from `least` to `most`, or one of some `choices`, each with its label.
const ON_OFF = {on: "on", off: "off"};
const labelled = values => Object.fromEntries(values.map(value => [value, String(value)]));
const SETTINGS = {
  "toy-depth": {start: 4, least: 1, most: 9},
  "toy-window": {start: 3, least: 1, most: 6},
  "toy-input": {start: 6, least: 0, most: OUTPUT},
  "toy-ahead": {start: "off", choices: ON_OFF},
  context: {start: 256, least: 16, most: MOST_TOKENS},
  window: {start: 8, least: 1, most: MOST_TOKENS},
  sinks: {start: 4, least: 0, most: 64},
  depth: {start: 8, least: 1, most: 128},
  stride: {start: 0, least: 0, most: MOST_TOKENS},
  position: {start: null, least: 0},  // null is the last token, whatever the context
  top: {start: "none", choices: {none: "none", full: "full", "ssm(0.9)": "SSM, 0.9", "ssm(0.99)": "SSM, 0.99"}},
  needle: {start: 30, least: 0, most: DATA.needle.context - 1},
  keys: {start: "512", choices: labelled(Object.keys(DATA.loss.sinks))},
  keep: {start: "on", choices: ON_OFF},
  streamed: {start: LOSS_BINS.at(-1), least: LOSS_BINS[0], most: LOSS_BINS.at(-1), step: LOSS_BINS[0]},
  pairs: {start: "160", choices: labelled(DATA.retrieval.lengths.map(length => length.pairs))},
  place: {start: 5, least: 1, most: DATA.retrieval.lengths[0].positions.length},
  rope: {start: "off", choices: ON_OFF},
  trained: {start: 128, least: 16, most: MOST_TOKENS},
};
const DEFAULTS = Object.fromEntries(Object.entries(SETTINGS).map(([key, {start}]) => [key, start]));

const mostOf = (key, settings) => SETTINGS[key].most ?? settings.context - 1;
const valueOf = (key, settings) => settings[key] ?? settings.context - 1;

/** The allowed number that is nearest to this one. */
function nearestAllowed(key, value, settings) {
  const {least, step = 1} = SETTINGS[key];
  return clamp(step * Math.round(value / step), least, mostOf(key, settings));
}

/** An output that is at the context's end, or past it, follows the end from then on. */
function changed(settings, changes) {
  const next = {...settings, ...changes};
  if (next.position >= next.context - 1) next.position = null;
  return next;
}

const differing = (settings, from) => Object.keys(settings).filter(key => settings[key] !== from[key]);

/** An address, as #depth=12; or with a section first, as #costs&depth=12. */
function fragmentOf(settings, section) {
  const parts = differing(settings, DEFAULTS).map(key => `${key}=${settings[key]}`);
  return `#${(section ? [section.id, ...parts] : parts).join("&")}`;
}

/** The settings in an address. If any part is spoiled: the defaults, and that part. */
function readFragment(fragment) {
  const given = [...new URLSearchParams(fragment.slice(1))], found = {...DEFAULTS};
  const isKnown = key => Object.hasOwn(SETTINGS, key);
  for (const [key, text] of given.filter(([key]) => isKnown(key))) {
    found[key] = SETTINGS[key].choices ? text : typedNumber(text);
  }
  const isAllowed = key => SETTINGS[key].choices
    ? Object.hasOwn(SETTINGS[key].choices, found[key])
    : found[key] === nearestAllowed(key, found[key], found);
  const isRepeated = key => given.filter(([other]) => other === key).length > 1;
  const wrong = given.filter(([key]) => !isKnown(key) || isRepeated(key) || !isAllowed(key));
  const spoiled = wrong.find(([key]) => key !== "position") ?? wrong[0];  // its limit comes from the context
  return spoiled ? {settings: DEFAULTS, spoiled: spoiled.join("=")} : {settings: changed(found, {})};
}

/** The stack that the settings describe, and the inputs that its output i is blind to. */
function stackOf(settings) {
  const {context: n, depth, top} = settings, i = valueOf("position", settings);
  const layer = {w: settings.window, sinks: settings.sinks, stride: settings.stride};
  const topKind = top === "none" ? null : top.split("(")[0];
  const band = blindSpans(layer, depth, i);  // of the window layers, before any top layer
  return {layer, depth, topKind, n, i, band, gaps: topKind ? [] : band};
}

const windowsAlone = settings => stackOf({...settings, stride: 0, top: "none"});
