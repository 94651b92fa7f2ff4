// The first figure's network, followed one arrow at a time. It knows who reads whom, and no formula.
// A row of tokens is an array of booleans. Row 0 is the inputs, and the last row is the outputs.
"use strict";

const TOKENS = 20, OUTPUT = TOKENS - 1;

/** Why token i reads token j in one layer, as the kind of arrow to draw; or null if it does not. */
function arrowKind({w, sinks, ahead}, i, j) {
  if (j > i) return ahead && i < sinks ? "full" : null;
  if (j < sinks) return "sink";
  return i - j < w ? "window" : null;
}

/** Start from one token, and take that many steps along links(from, to). */
function spread(start, steps, links) {
  const rows = [range(TOKENS, j => j === start)];
  for (let step = 0; step < steps; step++) {
    const last = rows.at(-1);
    rows.push(range(TOKENS, to => last.some((reached, from) => reached && links(from, to))));
  }
  return rows;
}

/** In each row, the tokens that have a path to the output. */
const sourcesOf = net => spread(OUTPUT, net.depth, (i, j) => arrowKind(net, i, j)).reverse();

/** In each row, the tokens that an input has a path to. */
const influenceOf = (net, input) => spread(input, net.depth, (j, i) => arrowKind(net, i, j));

/** One token in each row, from an input that is a source to the output: by way of a sink, if that reads ahead. */
function pathFrom(net, sources, input) {
  const sink = net.sinks - 1, isShortcut = arrowKind(net, sink, input) === "full" && sources[1][sink];
  const path = isShortcut ? [input, sink] : [input];
  for (const row of sources.slice(path.length)) {
    const here = path.at(-1);
    path.push(row.findLastIndex((isSource, i) => isSource && arrowKind(net, i, here)));
  }
  return path;
}

/** The intervals in which a row is false. */
const gapsIn = row => complement(row.flatMap((x, j) => x ? [[j, j]] : []), 0, OUTPUT);
