// The three measured figures. Every value comes from data.js.
"use strict";

const NEEDLE_MODELS = {
  "window(8, sinks=4)": {name: "a fourth window", kind: "window"},
  "full": {name: "a full layer", kind: "full"},
  "ssm(0.9)": {name: "an SSM with decay 0.9", kind: "ssm"},
  "ssm(0.99)": {name: "an SSM with decay 0.99", kind: "ssm"},
};
const NEEDLE_ROW = {top: 20, bottom: 34};  // the tokens, above the models' curves
const APART = 3;  // pixels to either side, for two measurements at one place

/** Values as a staircase: the k-th is level from edges(k) to edges(k + 1). */
const steps = (values, edges, y) => values.flatMap((value, k) => [[edges(k), y(value)], [edges(k + 1), y(value)]]);
const areaUnder = (points, floor) => [[points[0][0], floor], ...points, [points.at(-1)[0], floor]];

function drawNeedle(figure, {needle}) {
  const {tops, context, chance} = DATA.needle, sheet = new Sheet(figure);
  const x = tokenScale(context, 40, sheet.width - 8), floor = sheet.height - AXIS_HEIGHT;
  const band = complement(tops["window(8, sinks=4)"].support, 0, context - 1);
  const height = (floor - NEEDLE_ROW.bottom) / Object.keys(tops).length;

  // Each model has a chart of its own, because three of the four curves largely coincide.
  Object.entries(tops).forEach(([top, {accuracy, support}], k) => {
    const {name, kind} = NEEDLE_MODELS[top], bottom = NEEDLE_ROW.bottom + (k + 1) * height;
    const y = scale(0, 1, bottom, bottom - height + 26), points = steps(accuracy, j => x(j - 0.5), y);
    sheet.yAxis(x, y, "", [0, 1], percent);
    for (const [lo, hi] of complement(support, 0, context - 1)) {
      sheet.spans([[lo, hi]], x, y(1), y(0), "faint blind");
      sheet.text("the band", x((lo + hi) / 2), y(0.65), "finding ink");
    }
    sheet.polygons([areaUnder(points, y(0))], `pale ${kind}`);
    sheet.line(points, kind);
    sheet.line([[x.from, y(chance)], [x.to, y(chance)]], "thin dotted ink");
    sheet.line([[x(needle), y(0)], [x(needle), y(1)]], "thin ink");
    sheet.dot(x(needle), y(accuracy[needle]), 4, "ink");
    sheet.text("chance", x.to - 3, y(chance) - 8, "soft", "end");
    sheet.text(`With ${name}: ${percent(accuracy[needle])}`, x.from, y(1) - 11, `finding ${kind}`, "start");
  });
  sheet.xAxis(x, floor, "correct answers, by the needle’s position");

  const {top, bottom} = NEEDLE_ROW;
  sheet.lines(range(context, j => [[x(j), top + 2], [x(j), bottom - 2]]), "thin blind");
  sheet.text("tokens", 0, (top + bottom) / 2, "soft", "start");
  sheet.dot(x(needle), (top + bottom) / 2, 8, "ink handle");
  sheet.text("← needle →", x(needle), top - 11, "finding ink");

  const [windows, ...others] = Object.entries(tops).map(([top, {accuracy}]) => ({
    name: NEEDLE_MODELS[top].name, right: percent(accuracy[needle]),
  }));
  return {
    finding: [
      holds(band, needle)
        ? `At position ${needle} the needle is in the band, so the model with four windows must guess among ${1 / chance} tokens.`
        : `At position ${needle} the needle has a path to the output, even in the model with four windows.`,
      `That model is correct ${windows.right} of the time.`,
      `The others are correct ${series(others.map(({name, right}) => `${right} of the time with ${name}`))}.`,
    ],
    pick: across => ({needle: x.valueAt(across)}),
  };
}

function drawLoss(figure, {keys, keep, streamed}) {
  const {tokens, full, model} = DATA.loss, sheet = new Sheet(figure);
  const aboveFull = curve => curve.map((loss, k) => loss - full[k]);
  const curves = {sink: aboveFull(DATA.loss.sinks[keys]), window: aboveFull(DATA.loss.window[keys])};
  const [chosen, other] = keep === "on" ? ["sink", "window"] : ["window", "sink"];
  const all = Object.values(curves).flat(), bins = tokens.indexOf(streamed) + 1;

  const x = scale(0, tokens.at(-1), 34, sheet.width - 6);
  const y = scale(Math.min(0, ...all), 1.2 * Math.max(...all), sheet.height - AXIS_HEIGHT, LINE_HEIGHT + 6);
  sheet.yAxis(x, y, `${model.split(/[/-]/)[1]}: loss above full attention, in nats`, roundTicks(0, y.hi, 5));
  sheet.xAxis(x, y.from, "tokens so far");
  sheet.line([[x(keys), y.from], [x(keys), y.to]], "thin dotted soft");
  sheet.text("the cache is full", x(keys) + 5, y.to + 8, "finding ink", "start");
  const pointsOf = kind => steps(curves[kind].slice(0, bins), k => x(tokens[k - 1] ?? 0), y);
  sheet.polygons([areaUnder(pointsOf(chosen), y(0))], `pale ${chosen}`);
  sheet.line(pointsOf(chosen), `thick ${chosen}`);
  sheet.line(pointsOf(other), other);

  const late = kind => curves[kind].filter((_, k) => k < bins && tokens[k] > keys);
  const mean = kind => late(kind).reduce((sum, loss) => sum + loss) / late(kind).length;
  const above = kind => {
    const nats = Math.abs(mean(kind)).toFixed(2);
    return nats > 0 ? `${nats} nats ${mean(kind) < 0 ? "below" : "above"}` : "within 0.005 nats of";
  };
  const names = {sink: "With the sinks", window: "Without the sinks"};
  return {
    finding: streamed <= keys ? [`All ${count(streamed)} tokens still fit in the cache, so nothing is lost yet.`] : [
      `${names[chosen]}, the mean loss from token ${keys} to ${count(streamed)} is ${above(chosen)} full attention’s.`,
      `${names[other]} and with as many keys, it is ${above(other)} full attention’s.`,
    ],
    pick: across => ({streamed: x.valueAt(across)}),
  };
}

function drawRetrieval(figure, {pairs, place}) {
  const {context, positions, stacks} = DATA.retrieval.lengths.find(length => String(length.pairs) === pairs);
  const [[, full], [streamingText, streaming]] = Object.entries(stacks), k = place - 1;
  const windowStart = context - Number(streamingText.match(/\d+/)[0]);
  const band = complement(streaming.support, 0, context - 1);

  const sheet = new Sheet(figure), x = tokenScale(context, 42, sheet.width - 8);
  const y = scale(0, 1, sheet.height - AXIS_HEIGHT - 5, 2 * LINE_HEIGHT + 6);
  sheet.spans(band, x, y.to, y.from, "faint blind");
  sheet.spans([[windowStart, context - 1]], x, y.to, y.from, "pale window");
  sheet.yAxis(x, y, "how often the code is found", [0, 0.5, 1], percent);
  sheet.xAxis(x, y.from + 5, "the code’s position");
  for (const [lo, hi] of band) sheet.text("the band", x((lo + hi) / 2), y.to - 9, "finding ink");
  sheet.text("the window", x.to, y.to - 9, "finding window", "end");
  sheet.line([[x(positions[k]), y.from], [x(positions[k]), y.to]], "thin dotted ink");
  for (const [{accuracy, low, high}, kind, shift] of [[full, "full", -APART], [streaming, "window", APART]]) {
    positions.forEach((j, p) => {
      sheet.line([[x(j) + shift, y(low[p])], [x(j) + shift, y(high[p])]], `thin ${kind} interval`);
      sheet.dot(x(j) + shift, y(accuracy[p]), p === k ? 5 : 3, kind);
    });
  }

  const layers = `Through the model’s ${streamingText.split("*")[1]} layers`, cone = sizeOf(streaming.support.slice(-1));
  let where = "has a path to the output, but lies outside the window";
  if (holds(band, positions[k])) where = "lies in the band";
  if (positions[k] >= windowStart) where = "lies inside the window";
  return {
    finding: [
      `The code at position ${count(positions[k])} ${where}:`
        + ` the streaming model finds it ${percent(streaming.accuracy[k])} of the time.`,
      `With full attention, the model finds it ${percent(full.accuracy[k])} of the time.`,
      band.length ? `${layers}, the sinks and the last ${count(cone)} tokens have a path to the output.`
        : `${layers}, every token has a path to the output.`,
    ],
    pick: across => ({place: nearestIndex(positions, x.valueAt(across)) + 1}),
  };
}

function methodText({method, seeds}) {
  return seeds.length ? `${method} The random seeds were ${seeds[0]} to ${seeds.at(-1)}.` : method;
}
