// What the page computes, in closed form. peers/test_page.py holds it against the package.
// A layer is {w, sinks, stride}, with a stride of 0 for none. Intervals are inclusive.
"use strict";

const clamp = (x, lo, hi) => Math.max(lo, Math.min(hi, x));
const multiples = (lo, hi, step) => Math.max(0, Math.floor(hi / step) - Math.ceil(lo / step) + 1);

// The cone of output i starts at i - (w-1)L. The top layer also reads each multiple of the stride,
// which relays the (w-1)(L-1) positions before it; so of every stride, `gap` positions stay out.
const edge = (layer, depth, i) => Math.max(0, i - (layer.w - 1) * depth);
const gap = (layer, depth) => Math.max(0, layer.stride - 1 - (layer.w - 1) * (depth - 1));

/** How many of the inputs lo..hi cannot reach output i. */
function blindCount(layer, depth, i, lo = 0, hi = i) {
  const start = Math.max(lo, layer.sinks), stop = Math.min(hi + 1, edge(layer, depth, i));
  if (stop <= start) return 0;
  if (!layer.stride) return stop - start;
  const size = gap(layer, depth);
  const below = x => Math.floor(x / layer.stride) * size + clamp(x % layer.stride - 1, 0, size);
  return below(stop) - below(start);
}

/** The blind intervals, one at a time: there can be half a million. */
function* band(layer, depth, i) {
  if (!blindCount(layer, depth, i)) return;
  const last = edge(layer, depth, i) - 1;
  if (!layer.stride) return yield [layer.sinks, last];
  for (let kept = 0; kept < last; kept += layer.stride) {
    const lo = Math.max(kept + 1, layer.sinks), hi = Math.min(kept + gap(layer, depth), last);
    if (lo <= hi) yield [lo, hi];
  }
}

/** The intervals of 0..i that a band leaves. */
function* support(blind, i) {
  let next = 0;
  for (const [lo, hi] of blind) {
    if (next < lo) yield [next, lo - 1];
    next = hi + 1;
  }
  yield [next, i];
}

/** The fewest such layers that leave output i blind to nothing, or null. */
function closingDepth(layer, i) {
  let lo = 1, hi = i + 1;
  if (blindCount(layer, hi, i)) return null;
  while (lo < hi) {
    const middle = Math.floor((lo + hi) / 2);
    if (blindCount(layer, middle, i)) lo = middle + 1; else hi = middle;
  }
  return lo;
}

/** One head's scores over n positions, and the keys that it has cached at the last. */
function price({w, sinks, stride}, n) {
  const kept = Math.min(sinks, n), rest = n - kept, near = Math.min(w, rest);
  let scores = kept * n - kept * (kept - 1) / 2 + near * rest - near * (near - 1) / 2;
  const far = stride ? multiples(kept, n - w - 1, stride) : 0;  // these outlive the window
  if (far) scores += far * (n - w - stride * (Math.ceil(kept / stride) + (far - 1) / 2));
  return {scores, cached: kept + near + far};
}

const FULL = {w: Infinity, sinks: 0, stride: 0};

/** RoPE's slowest pair of features, in a head of 64 with base 10,000: its angle in radians. */
const slowestAngle = position => position * 10000 ** (-62 / 64);
