"""Answers that the kernel had no part in: plain attention, or the caller's reference."""

from dataclasses import dataclass

import numpy as np

from ...core.intervals import Bools, Floats, Ints
from ...core.tiled_jacobian import pieces
from ..precision import Precision
from .allowed import PAIRS_AT_A_TIME, Allowed
from .calls import Kernel
from .given import Given, Head
from .noise import Sample

PAIRS_A_HEAD = 2**25  # that plain attention scores where inputs= asks for a sample: about a second


class Plain:
    """softmax(scale · q kᵀ) v under the layer's mask, in float64, for these queries."""

    def __init__(self, allowed: Allowed, sample: Sample, queries: Ints, scale: float) -> None:
        self.allowed = allowed
        self.sample = sample
        self.queries = queries
        self.scale = scale
        given = allowed.given
        self.output = np.zeros((given.batch, given.heads, len(queries), given.width), given.dtype)
        self.log_sums = np.zeros(self.output.shape[:3])  # of each row's exp(scores)
        for heads in allowed.heads_alike():
            b, h = heads[0]
            for rows in allowed.tiles(np.flatnonzero(~allowed.ignored[b, h, queries])):
                keys = allowed.nearby_keys(b, queries[rows])
                pairs = allowed.pairs((b, h), queries[rows], keys)
                for head in heads:
                    self._attend(head, rows, keys, pairs)

    def _attend(self, head: Head, rows: Ints, keys: Ints, pairs: Bools) -> None:
        b, h = head
        scores = np.where(pairs, self.scores(head, self.queries[rows], keys), -np.inf)
        top = scores.max(axis=1, keepdims=True)
        e = np.exp(scores - top)
        v = self.sample.v[b, self.allowed.given.key_head(h), keys]
        self.output[b, h, rows] = e @ v / e.sum(axis=1, keepdims=True)
        self.log_sums[b, h, rows] = top[:, 0] + np.log(e.sum(axis=1))

    def scores(self, head: Head, queries: Ints, keys: Ints) -> Floats:
        b, h = head
        q, k = self.sample.q[b, h, queries], self.sample.k[b, self.allowed.given.key_head(h), keys]
        return self.scale * q.astype(np.float64) @ k.T

    def weights(self, keys: Ints, run: int = 1) -> Floats:
        starts = np.arange(0, len(keys), run)
        weights = np.zeros((*self.log_sums.shape, len(starts)), self.output.dtype)
        for tile in pieces(len(self.queries), max(1, PAIRS_AT_A_TIME // len(keys))):
            for head, pairs in self.allowed.by_head(self.queries[tile], keys):
                reads = pairs.any(axis=1)
                rows = tile.start + np.flatnonzero(reads)
                logs = self.scores(head, self.queries[rows], keys) - self.log_sums[head][rows, None]
                each = np.exp(np.where(pairs[reads], logs, -np.inf))
                weights[head][rows] = np.add.reduceat(each, starts, axis=1) if run > 1 else each
        return weights


class Reference:
    """The caller's function in its place."""

    def __init__(self, box: Kernel, sample: Sample, queries: Ints) -> None:
        self.box = box
        self.sample = sample
        self.queries = queries
        self.output = box(*sample)[:, :, queries]

    def weights(self, keys: Ints, run: int = 1) -> Floats:
        return self.box.weights(self.sample.q, self.sample.k, keys, run)[:, :, self.queries]


@dataclass(frozen=True)
class Answers:
    """The reference's, if there is one, and else plain attention's; for these queries."""

    allowed: Allowed
    reference: Kernel | None
    queries: Ints

    @property
    def name(self) -> str:
        return "the reference" if self.reference else "softmax(q k^T / sqrt(D)) v"

    def to(self, sample: Sample) -> Plain | Reference:
        if self.reference:
            return Reference(self.reference, sample, self.queries)
        return Plain(self.allowed, sample, self.queries, self.allowed.given.key_width**-0.5)

    def output(self, sample: Sample) -> Floats:
        return self.to(sample).output


def spread_queries(given: Given, keys_each: int, fewest: int = 1) -> Ints:
    """As many queries as plain attention can quickly score, evenly spread, and the last one."""
    count = min(max(PAIRS_A_HEAD // keys_each, fewest, 1), given.queries)
    return np.linspace(given.queries - 1, 0, count).round().astype(np.int64)[::-1]


def fitting_scale(box: Kernel, plain: Plain, precision: Precision) -> float | None:
    """The scale that the kernel seems to use, if it is not plain attention's. Within a row, the
    logs of the weights spread in proportion to the scale."""
    keys, (q, k, _) = plain.allowed.recent_keys(), plain.sample
    seen = box.weights(q, k, keys)[:, :, plain.queries]
    exact = seen > precision.floor / precision.eps
    ours, theirs = (np.ma.log(x * exact).var(axis=3).sum() for x in (plain.weights(keys), seen))
    times = float(np.ma.filled(np.sqrt(theirs / ours), 1.0))
    return times * plain.scale if abs(times - 1) > precision.eps else None
