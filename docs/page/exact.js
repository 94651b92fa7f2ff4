// Reach and prices in closed form, at any size. The tests hold all of it against the package.
// A layer is {w, sinks, stride}, with a stride of 0 for none. Intervals are inclusive.
"use strict";

const FULL = {w: Infinity, sinks: 0, stride: 0};

const range = (n, f = k => k) => Array.from({length: n}, (_, k) => f(k));
const clamp = (x, lo, hi) => Math.max(lo, Math.min(hi, x));
const sizeOf = spans => spans.reduce((sum, [lo, hi]) => sum + hi - lo + 1, 0);
const holds = (spans, j) => spans.some(([lo, hi]) => lo <= j && j <= hi);
const multiples = (lo, hi, step) => Math.max(0, Math.floor(hi / step) - Math.ceil(lo / step) + 1);

/** Where the cone of output i starts. */
const edgeOf = (layer, depth, i) => Math.max(0, i - (layer.w - 1) * depth);

/** The top layer reads each multiple of the stride, and each of those has a cone one layer lower. */
const closingStride = (layer, depth) => (layer.w - 1) * (depth - 1) + 1;

/** How many positions stay blind after each multiple of the stride. */
const strideGap = (layer, depth) => Math.max(0, layer.stride - closingStride(layer, depth));

/** How many inputs cannot reach output i. */
function blindCount(layer, depth, i) {
  const edge = edgeOf(layer, depth, i);
  if (edge <= layer.sinks) return 0;
  if (!layer.stride) return edge - layer.sinks;
  const gap = strideGap(layer, depth);
  const below = j => Math.floor(j / layer.stride) * gap + clamp(j % layer.stride - 1, 0, gap);
  return below(edge) - below(layer.sinks);
}

/** Those inputs, as intervals. */
function blindSpans(layer, depth, i) {
  if (!blindCount(layer, depth, i)) return [];
  const last = edgeOf(layer, depth, i) - 1;
  if (!layer.stride) return [[layer.sinks, last]];
  const spans = [];
  for (let kept = 0; kept < last; kept += layer.stride) {
    const lo = Math.max(kept + 1, layer.sinks), hi = Math.min(kept + strideGap(layer, depth), last);
    if (lo <= hi) spans.push([lo, hi]);
  }
  return spans;
}

/** The intervals of first..last that these leave. */
function complement(spans, first, last) {
  const others = [];
  let next = first;
  for (const [lo, hi] of spans) {
    if (next < lo) others.push([next, lo - 1]);
    next = hi + 1;
  }
  if (next <= last) others.push([next, last]);
  return others;
}

/** The least of 1..most for which a threshold condition is true, or null. */
function least(isTrue, most) {
  if (!isTrue(most)) return null;
  let lo = 1, hi = most;
  while (lo < hi) {
    const middle = Math.floor((lo + hi) / 2);
    if (isTrue(middle)) hi = middle;
    else lo = middle + 1;
  }
  return lo;
}

const closingDepth = (layer, i) => least(depth => !blindCount(layer, depth, i), i + 1);
const closingWindow = (layer, depth, i) => least(w => !blindCount({...layer, w}, depth, i), i + 1);

/** One head's scores over n positions, and the keys that it has cached at the last. */
function layerPrice({w, sinks, stride}, n) {
  const kept = Math.min(sinks, n), rest = n - kept, near = Math.min(w, rest);
  const sinkScores = kept * n - kept * (kept - 1) / 2;
  const windowScores = near * rest - near * (near - 1) / 2;
  // A multiple of the stride at j is read n - w - j more times once it has left the window.
  const far = stride ? multiples(kept, n - w - 1, stride) : 0;
  const meanPosition = far ? stride * (Math.ceil(kept / stride) + (far - 1) / 2) : 0;
  const strideScores = far ? far * (n - w - meanPosition) : 0;
  return {scores: sinkScores + windowScores + strideScores, cached: kept + near + far};
}

/** The same for a stack, given as pairs of a layer and how many of it there are. */
function price(stack, n) {
  const total = part => stack.reduce((sum, [layer, times]) => sum + times * layerPrice(layer, n)[part], 0);
  return {scores: total("scores"), cached: total("cached")};
}
