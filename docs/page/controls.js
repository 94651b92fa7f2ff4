// Sliders, switches and choices for the settings.
// Each control takes change({key: value}, complaint), and returns a function that shows the settings in it.
"use strict";

const MOST_EVEN = 127;  // a slider that goes past this has STOPS_A_DOUBLING stops to each doubling
const STOPS_A_DOUBLING = 8;  // enough to stop at every whole number up to 13
const POSITION_STOPS = 512;
const MOST_QUOTED = 60;  // characters of the reader's text in a notice

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const quoted = text => `“${text.slice(0, MOST_QUOTED)}”`;

function nearestIndex(values, x) {
  const distances = values.map(value => Math.abs(value - x));
  return distances.indexOf(Math.min(...distances));
}

/** The values that a slider stops at. */
function stopsOf(key, settings) {
  const {least, step = 1} = SETTINGS[key], most = mostOf(key, settings);
  if (most / step <= MOST_EVEN) return range((most - least) / step + 1, k => least + k * step);
  const values = key === "position"
    ? range(POSITION_STOPS + 1, k => k * most / POSITION_STOPS)
    : range(STOPS_A_DOUBLING * Math.log2(most) + 1, k => 2 ** (k / STOPS_A_DOUBLING));
  if (key === "depth") {  // the captions name the depth that closes the band
    const {layer, i} = stackOf(settings);
    values.push(closingDepth(layer, i) ?? least);
  }
  return [...new Set([least, ...values.map(value => nearestAllowed(key, value, settings))])].sort((a, b) => a - b);
}

/** The value to use for what was typed, and a complaint if it is not what was asked for.
 * The press that leaves the field may change any setting, so the complaint must stay true whatever they become. */
function readTyped(key, name, text, settings) {
  const typed = typedNumber(text), {least, most, step} = SETTINGS[key];
  if (typed === null) {
    return {value: settings[key], complaint: `${quoted(text)} is not a whole number like 4096 or 128k.`};
  }
  const asked = key === "position" && typed < 0 ? settings.context + typed : typed;
  const value = nearestAllowed(key, asked, settings);
  if (value === asked) return {value};
  const limits = `${count(least)} to ${count(mostOf(key, settings))}${step ? ` in steps of ${step}` : ""}`;
  const where = most ? "In this figure" : `In a context of ${count(settings.context)}`;
  return {value, complaint: `${where}, ${quoted(name)} goes from ${limits}, so ${count(typed)} was read as ${count(value)}.`};
}

function numberControl(box, key, name, change) {
  const field = element("input", {type: "text", autocomplete: "off", spellcheck: false});
  const slider = element("input", {type: "range", ariaLabel: name});
  box.classList.add("number");
  const longest = count(SETTINGS[key].most ?? MOST_TOKENS).split(",");  // a comma is half as wide as a digit
  box.style.setProperty("--digits", longest.join("").length + (longest.length - 1) / 2);
  box.replaceChildren(element("label", {}, name, field), slider);
  // The first click, on arriving or after Enter, selects the number so that typing replaces it. The next places the caret.
  let isFirstClick = false;
  field.addEventListener("focus", () => { isFirstClick = true; });
  field.onkeydown = ({key}) => { isFirstClick = key === "Enter"; };
  field.onclick = () => {
    if (isFirstClick && field.selectionStart === field.selectionEnd) field.select();
    isFirstClick = false;
  };
  return settings => {
    const stops = stopsOf(key, settings), value = valueOf(key, settings);
    slider.ariaValueText = count(value);
    // It has no commas while it is edited, as a digit more or less would put them out of place.
    field.value = document.activeElement === field ? value : count(value);
    field.onblur = () => { field.value = count(value); };
    field.onfocus = () => {
      if (field.value === String(value)) return;
      field.value = value;
      field.select();  // as Tab had, before the text was replaced
    };
    slider.max = stops.length - 1;
    slider.value = nearestIndex(stops, value);
    slider.oninput = () => change({[key]: stops[slider.value]});
    field.onchange = () => {
      const {value, complaint} = readTyped(key, name, field.value, settings);
      change({[key]: value}, complaint);
    };
  };
}

function switchControl(box, key, name, change) {
  const input = element("input", {type: "checkbox", role: "switch"});
  input.onchange = () => change({[key]: input.checked ? "on" : "off"});
  box.classList.add("switch");
  box.replaceChildren(element("label", {}, input, name));
  return settings => { input.checked = settings[key] === "on"; };
}

function choiceControl(box, key, name, change) {
  const group = `${box.closest("figure").id}-${key}`;
  const labels = Object.entries(SETTINGS[key].choices).map(([value, label]) => {
    const onchange = () => change({[key]: value});
    return element("label", {}, element("input", {type: "radio", name: group, value, onchange}), label);
  });
  box.replaceChildren(element("fieldset", {}, element("legend", {}, name), ...labels));
  return settings => {
    for (const input of box.querySelectorAll("input")) input.checked = input.value === settings[key];
  };
}

/** Fill a box such as <div data-control="depth">Layers</div>. */
function makeControl(box, change) {
  const key = box.dataset.control, {choices} = SETTINGS[key];
  if (!choices) return numberControl(box, key, box.textContent, change);
  return (choices === ON_OFF ? switchControl : choiceControl)(box, key, box.textContent, change);
}
