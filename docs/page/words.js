// Numbers as the page writes and reads them. A count has commas, and only a weight has an exponent.
"use strict";

const MOST_SPANS = 4;  // intervals that are written out; of more, the middle ones are counted
const UNITS = {"": 1, k: 2 ** 10, m: 2 ** 20};

const count = new Intl.NumberFormat("en", {maximumFractionDigits: 6}).format;
const rounded = x => count(x >= 100 ? Math.round(x) : Number(x.toPrecision(Math.abs(x - 1) < 0.005 ? 7 : 3)));
const series = items => new Intl.ListFormat("en-GB").format(items);
const counted = (n, one, many = `${one}s`) => `${count(n)} ${n === 1 ? one : many}`;

/** A share is never rounded to all or nothing. */
function percent(share) {
  if (share > 0.99 && share < 1) return "over 99%";
  if (share > 0 && share < 0.01) return "under 1%";
  return `${Math.round(100 * share)}%`;
}

/** As closure.py prints a weight. It comes as its logarithm, for it may be too small for a float. */
function weightText(log10) {
  const whole = Math.floor(log10);
  const [digits, carry] = (10 ** (log10 - whole)).toExponential(2).split("e");
  const exponent = whole + Number(carry);
  return `${digits}e${exponent < 0 ? "-" : "+"}${String(Math.abs(exponent)).padStart(2, "0")}`;
}

const spanText = ([lo, hi]) => lo === hi ? count(lo) : `${count(lo)} to ${count(hi)}`;

function spansText(spans) {
  if (spans.length <= MOST_SPANS) return series(spans.map(spanText));
  const between = counted(spans.length - 3, "more stretch", "more stretches");
  return series([spanText(spans[0]), spanText(spans[1]), between, spanText(spans.at(-1))]);
}

const inputsText = spans => `${sizeOf(spans) === 1 ? "input" : "inputs"} ${spansText(spans)}`;

/** What a claim about the output holds for: a pinned one says nothing of the length. */
const forOutput = ({n, i}) => i === n - 1 ? "at this length" : `for output ${count(i)}`;

/** What follows "Output 255", given the intervals that it is blind to. */
function blindText(gaps, i) {
  const size = sizeOf(gaps), inputs = counted(size, "input");
  if (!size) return "can be reached from every earlier input";
  if (gaps.length === 1) return `is blind to a band of ${inputs}, ${spanText(gaps[0])}`;
  return `is blind to ${inputs} (${percent(size / (i + 1))}), in ${count(gaps.length)} separate gaps`;
}

/** A whole number as the commands' flags take it: 4096, 128k, 1.5M, 131,072 or 131_072. Else null. */
function typedNumber(text) {
  const pattern = /^([-+]?(?:\d{1,3}(?:[, ]\d{3})+|\d+(?:_\d+)*|\d*\.\d+(?= ?[km]))) ?([km]?)$/;
  const found = text.trim().toLowerCase().match(pattern);
  const value = found && Number(found[1].replace(/[, _]/g, "")) * UNITS[found[2]];
  return Number.isInteger(value) ? value : null;
}
