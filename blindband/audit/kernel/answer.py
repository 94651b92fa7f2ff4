"""Answers that the kernel had no part in: plain attention, or the caller's reference."""

import numpy as np

from ...core.intervals import Floats, Ints
from ..precision import Precision
from .allowed import Allowed
from .calls import Head, Kernel
from .noise import Sample


class Plain:
    """softmax(scale · q kᵀ) v under the layer's mask, in float64, for these queries."""

    def __init__(self, allowed: Allowed, sample: Sample, queries: Ints, scale: float) -> None:
        self.allowed = allowed
        self.sample = sample
        self.queries = queries
        self.scale = scale
        box = allowed.box
        self.output = np.zeros((box.batch, box.heads, len(queries), box.width), box.dtype)
        self.log_sums = np.zeros(self.output.shape[:3])  # of each row's exp(scores)
        for b, h in box.every_head:
            v = sample.v[b, box.key_head(h)]
            for rows in allowed.tiles(np.flatnonzero(~box.ignored[b, h, queries])):
                keys = allowed.nearby_keys(b, queries[rows])
                pairs = allowed.pairs((b, h), queries[rows], keys)
                scores = np.where(pairs, self.scores((b, h), queries[rows], keys), -np.inf)
                top = scores.max(axis=1, keepdims=True)
                e = np.exp(scores - top)
                self.output[b, h, rows] = e @ v[keys] / e.sum(axis=1, keepdims=True)
                self.log_sums[b, h, rows] = top[:, 0] + np.log(e.sum(axis=1))

    def scores(self, head: Head, queries: Ints, keys: Ints) -> Floats:
        b, h = head
        q, k = self.sample.q[b, h, queries], self.sample.k[b, self.allowed.box.key_head(h), keys]
        return self.scale * q.astype(np.float64) @ k.T

    def weights(self, keys: Ints) -> Floats:
        weights = np.zeros((*self.log_sums.shape, len(keys)), self.output.dtype)
        for head, pairs, _ in self.allowed.by_head(keys):
            rows = np.flatnonzero(pairs[self.queries].any(axis=1))
            logs = self.scores(head, self.queries[rows], keys) - self.log_sums[head][rows, None]
            weights[head][rows] = np.exp(np.where(pairs[self.queries[rows]], logs, -np.inf))
        return weights


class Reference:
    """The caller's function in its place, for every query."""

    def __init__(self, box: Kernel, sample: Sample) -> None:
        self.box = box
        self.sample = sample
        self.output = box(*sample)

    def weights(self, keys: Ints) -> Floats:
        weights = self.box.weights(self.sample.q, self.sample.k, keys)
        return self.box.finite(weights, "random q and k, and a one-hot v")


def fitting_scale(plain: Plain, precision: Precision) -> float | None:
    """The scale that the kernel seems to use, if it is not plain attention's. Within a row, the
    logs of the weights spread in proportion to the scale."""
    keys, (q, k, _) = plain.allowed.recent_keys(), plain.sample
    seen = plain.allowed.box.weights(q, k, keys)[:, :, plain.queries]
    exact = seen > precision.floor / precision.eps
    ours, theirs = (np.ma.log(x * exact).var(axis=3).sum() for x in (plain.weights(keys), seen))
    times = float(np.ma.filled(np.sqrt(theirs / ours), 1.0))
    return times * plain.scale if abs(times - 1) > precision.eps else None
