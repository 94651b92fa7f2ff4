// The first figure: a few tokens as dots, and an arrow wherever one reads another.
"use strict";

const TOY_SINKS = 2;
const ARROW_HEAD = 5;  // pixels long
const OUTPUT_LABEL = 55;  // pixels that the word "output" needs
const WHY_MARGINS = {left: 46, right: 2, top: 28, bottom: 46};

function drawWhy(figure, settings) {
  const net = {
    depth: settings["toy-depth"], w: settings["toy-window"], sinks: TOY_SINKS, ahead: settings["toy-ahead"] === "on",
  };
  const input = settings["toy-input"], sources = sourcesOf(net), influence = influenceOf(net, input);
  const gaps = gapsIn(sources[0]), support = complement(gaps, 0, OUTPUT);

  const sheet = new Sheet(figure), {left, right, top, bottom} = WHY_MARGINS;
  const x = tokenScale(TOKENS, left, sheet.width - right), y = scale(0, net.depth, sheet.height - bottom, top);
  const grid = {sheet, x, y, radius: Math.min(6, (x(1) - x(0)) / 4)};
  drawReads(grid, net, sources);
  drawTokens(grid, sources);
  if (sources[0][input]) drawPath(grid, pathFrom(net, sources, input));
  else drawDeadEnd(grid, influence);
  labelWhy(grid, net, gaps, input);

  const farthest = influence.at(-1).lastIndexOf(true);
  return {
    finding: [
      `The output ${blindText(gaps, OUTPUT)}.`,
      `Through ${counted(net.depth, "layer")}, it depends on ${inputsText(support)}.`,
      sources[0][input]
        ? `Input ${input} reaches it along the thick path.`
        : `Input ${input} gets no farther than token ${farthest}.`,
    ],
    pick: at => ({"toy-input": x.valueAt(at)}),
  };
}

/** Arrows from token j of one row to token i of the next, each given as [row, j, i]. */
function drawArrows({sheet, x, y, radius}, arrows, style) {
  const shafts = [], heads = [];
  for (const [row, j, i] of arrows) {
    const angle = Math.atan2(y(row + 1) - y(row), x(i) - x(j));
    const back = ([u, v], length, turn = 0) => [u - length * Math.cos(angle + turn), v - length * Math.sin(angle + turn)];
    const tip = back([x(i), y(row + 1)], radius + 1);
    shafts.push([[x(j), y(row)], back(tip, ARROW_HEAD / 2)]);
    heads.push([tip, back(tip, ARROW_HEAD, Math.PI / 7), back(tip, ARROW_HEAD, -Math.PI / 7)]);
  }
  sheet.lines(shafts, style);
  sheet.polygons(heads, style);
}

/** The arrows, and strongly those on a path to the output. A fan in every layer would hide the rest. */
function drawReads(grid, net, sources) {
  const isNear = (j, i) => Math.abs(i - j) < Math.max(net.w, TOY_SINKS);
  const pairs = range(net.depth).flatMap(row => range(TOKENS ** 2, k => [row, k % TOKENS, Math.floor(k / TOKENS)]))
    .filter(([row, j, i]) => row === 0 || isNear(j, i) || (row === net.depth - 1 && i === OUTPUT));
  const isOnPath = ([row, , i]) => sources[row + 1][i];
  for (const [kind, strength] of [["sink", "faint"], ["full", "faint"], ["window", ""]]) {
    const arrows = pairs.filter(([, j, i]) => arrowKind(net, i, j) === kind);
    drawArrows(grid, arrows.filter(arrow => !isOnPath(arrow)), `thin pale ${kind}`);
    drawArrows(grid, arrows.filter(isOnPath), `thin ${strength} ${kind}`);
  }
}

function drawTokens({sheet, x, y, radius}, sources) {
  sources.forEach((row, level) => row.forEach((isSource, j) => {
    sheet.dot(x(j), y(level), radius, `token ${!isSource ? "blind" : j < TOY_SINKS ? "sink" : "window"}`);
  }));
}

function drawPath({sheet, x, y, radius}, path) {
  sheet.line(path.map((j, row) => [x(j), y(row)]), "thick ink path");
  path.forEach((j, row) => sheet.dot(x(j), y(row), radius, "ink followed"));
}

/** All the tokens that an input moves, none of which is the output. */
function drawDeadEnd({sheet, x, y, radius}, influence) {
  const farthest = influence.map(row => row.lastIndexOf(true));
  sheet.line(farthest.map((j, row) => [x(j), y(row)]), "dashed ink");
  influence.forEach((row, level) => row.forEach((isMoved, j) => {
    if (isMoved) sheet.dot(x(j), y(level), radius / 2, "ink followed");
  }));
  const end = Math.min(x(farthest.at(-1)) + radius, x(OUTPUT) - OUTPUT_LABEL);
  sheet.text(`input ${farthest[0]} stops at ${farthest.at(-1)}`, end, y.to - 18, "ink", "end");
}

function labelWhy({sheet, x, y}, net, gaps, input) {
  for (const row of range(net.depth + 1)) sheet.text(row ? `layer ${row}` : "inputs", 0, y(row), "soft", "start");
  sheet.text("output", x(OUTPUT), y.to - 18, "finding window");
  const every = x(1) - x(0) > 2 * LINE_HEIGHT ? 1 : 2;  // numbers, so that they do not touch
  for (const j of range(TOKENS).filter(j => j % every === input % every)) {
    sheet.text(j, x(j), y(0) + 16, j === input ? "finding ink" : "soft");
  }
  const below = y(0) + 27;
  sheet.spans([[0, TOY_SINKS - 1]], x, below, below + 2, "sink");
  sheet.text("sinks", x(TOY_SINKS - 0.75), below + 11, "finding sink", "end");
  sheet.spans(gaps, x, below, below + 2, "soft");
  const words = gaps.length ? `the band: ${counted(sizeOf(gaps), "blind input")}` : "nothing is blind";
  sheet.text(words, x(TOY_SINKS), below + 11, "finding ink", "start");
}
