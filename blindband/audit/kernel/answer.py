"""The kernel on noise, beside an answer that it had no part in: plain attention, or a reference.

Both the outputs and each key's weight are compared. One key among thousands is lost in an output's
rounding, but not in that of its own weight.
"""

from dataclasses import dataclass

import numpy as np

from ...core.intervals import Floats, Ints, runs
from ...describe import spans_text
from ..precision import ROUNDINGS, Precision, shares_off
from .allowed import Allowed
from .blame import Row, first_index
from .calls import Head, Kernel
from .noise import Noise


class Plain:
    """softmax(scale · q kᵀ) v under the layer's mask, in float64, for these queries."""

    def __init__(self, allowed: Allowed, noise: Noise, queries: Ints, scale: float) -> None:
        self.allowed = allowed
        self.noise = noise
        self.queries = queries
        self.scale = scale
        self.output = np.zeros_like(noise.output[:, :, queries])
        self.log_sums = np.zeros(self.output.shape[:3])  # of each row's exp(scores)
        for b, h in allowed.box.each_head():
            v = noise.v[b, allowed.box.key_head(h)]
            for rows in allowed.tiles(np.flatnonzero(~allowed.box.ignored[b, h, queries])):
                pairs = allowed.pairs((b, h), queries[rows], np.arange(len(v)))
                keys = np.flatnonzero(pairs.any(axis=0))
                scores = np.where(pairs[:, keys], self.scores((b, h), queries[rows], keys), -np.inf)
                top = scores.max(axis=1, keepdims=True)
                e = np.exp(scores - top)
                self.output[b, h, rows] = e @ v[keys] / e.sum(axis=1, keepdims=True)
                self.log_sums[b, h, rows] = top[:, 0] + np.log(e.sum(axis=1))

    def scores(self, head: Head, queries: Ints, keys: Ints) -> Floats:
        b, h = head
        q, k = self.noise.q[b, h, queries], self.noise.k[b, self.allowed.box.key_head(h), keys]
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

    def __init__(self, box: Kernel, noise: Noise) -> None:
        self.box = box
        self.noise = noise
        self.queries = np.arange(box.queries)
        self.output = box.finite(box(noise.q, noise.k, noise.v))

    def weights(self, keys: Ints) -> Floats:
        return self.box.weights(self.noise.q, self.noise.k, keys)


@dataclass(frozen=True)
class WrongWeight:
    row: Row
    key: int
    weight: float
    expected: float
    share: float  # their difference, as a share of the larger


def worst_weight(
    box: Kernel, noise: Noise, answer: Plain | Reference, keys: Ints, precision: Precision
) -> WrongWeight | None:
    """Of the weights that differ by more than rounding, the one that differs most for its size."""
    worst = None
    for block in box.blocks(keys):
        weights = box.finite(box.weights(noise.q, noise.k, block))[:, :, answer.queries]
        expected = answer.weights(block)
        larger = np.maximum(np.abs(weights), np.abs(expected))
        wrong = np.abs(weights - expected) > precision.weight_slack(larger, box.n)
        if not wrong.any():
            continue
        shares = np.abs(weights - expected) / np.where(wrong, larger, np.inf)
        b, h, r, c = at = first_index(shares == shares.max())
        if not worst or shares[at] > worst.share:
            row = b, h, int(answer.queries[r])
            worst = WrongWeight(row, int(block[c]), weights[at], expected[at], shares[at])
    return worst


def output_lines(noise: Noise, answer: Plain | Reference, precision: Precision) -> list[str]:
    """Where the outputs differ by more than rounding, and how far."""
    shares = shares_off(noise.output[:, :, answer.queries], answer.output)
    wrong = shares > ROUNDINGS * precision.eps
    if not wrong.any():
        return []
    b, h, r = first_index(shares == shares.max())
    off = f"off by {100 * shares.max():.3g}% of its size"
    line = f"batch row {b}, head {h}: query {answer.queries[r]} is"
    line += f" {off if np.isfinite(shares.max()) else 'NaN or infinite'}"
    if wrong[b, h].sum() > 1 and len(answer.queries) == noise.output.shape[2]:
        line += f"; in all, queries {spans_text(runs(wrong[b, h]))} differ"
    if (heads := wrong.any(axis=2).sum()) > 1:
        line += f" (and {heads - 1} more of {wrong[..., 0].size} heads)"
    return [line]


def fitting_scale(plain: Plain, precision: Precision) -> float | None:
    """Another scale at which plain attention gives the kernel's outputs, if there is one.

    Log weights lie on a line against the scores. Its slope is read off the heaviest keys of the
    row with the largest denominator, which is one with many keys.
    """
    box, noise = plain.allowed.box, plain.noise
    b, h, r = first_index(plain.log_sums == plain.log_sums.max())
    query = int(plain.queries[r])
    keys = np.flatnonzero(plain.allowed.row((b, h), query))
    scores = plain.scores((b, h), np.array([query]), keys)[0]
    top = scores.argsort()[-box.width :]
    weights = box.weights(noise.q, noise.k, keys[top])[b, h, query].astype(np.float64)
    exact = weights > precision.floor / precision.eps
    x, y = scores[top][exact], np.log(weights[exact])
    if len(np.unique(x)) < 2:
        return None
    scale = plain.scale * float((x - x.mean()) @ y / np.square(x - x.mean()).sum())
    if abs(scale / plain.scale - 1) <= precision.eps:
        return None
    rescaled = Plain(plain.allowed, noise, plain.queries, scale)
    return None if output_lines(noise, rescaled, precision) else scale
