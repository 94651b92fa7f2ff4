"""What the weights at k = 0 show: how a bias falls with distance, and keys counted twice.

With no bias a row's weights are level, and under ALiBi their logs lie on a falling line.
"""

import numpy as np

from ...core.intervals import Bools, Floats, Ints, runs
from ...describe import spans_text
from ..precision import ROUNDINGS, Precision
from .calls import Kernel
from .given import Head

NO_SLOPE = 1e-30  # stands for 0: no context is long enough for it to matter
STEEPEST = 8  # e-folds a position, supposed where no row has two weights; ALiBi's are 1 at most
FIT_MARGIN = 3  # e-folds above the floor at which a weight may vanish, as the line is only a fit


class Bias:
    """Each row's least, largest and total weight, and a line of log weight y against distance d."""

    def __init__(self, box: Kernel, keys: Ints, precision: Precision) -> None:
        self.keys = keys
        self.precision = precision
        self.least = np.full(box.ignored.shape, np.inf)
        self.largest = np.zeros(box.ignored.shape)
        self.total = np.zeros(box.ignored.shape)
        batch, heads, queries = box.given.rows_shape
        self.sums = np.zeros((batch, heads, 5, queries))  # of 1, d, y, d² and d·y

    def add(self, head: Head, weights: Floats, allowed: Bools, distance: Ints) -> None:
        rows = np.flatnonzero(allowed.any(axis=1))
        weights, at = weights[rows], (*head, rows)
        read = allowed[rows] & (weights > 0)
        self.least[at] = np.minimum(self.least[at], weights.min(1, where=read, initial=np.inf))
        self.largest[at] = np.maximum(self.largest[at], weights.max(1, where=read, initial=0))
        self.total[at] += weights.sum(axis=1, where=read)

        d, y = np.where(read, distance[rows], 0), np.log(np.where(read, weights, 1))
        sums = [x.sum(axis=1, dtype=np.float64) for x in (read, d, y)]
        sums += [np.einsum("qk,qk->q", d, x, dtype=np.float64) for x in (d, y)]
        self.sums[head][:, rows] += sums

    def horizons(self, head: Head) -> Floats:
        """For each row, the distance from which its weights may have fallen below the floor.

        The line is fitted by least squares, with one slope for the head and a height for each row.
        """
        has_weights = self.sums[head][0] > 0
        count, d, y, dd, dy = self.sums[head][:, has_weights]
        spread = (dd - d * d / count).sum()
        slope = max(-(dy - d * y / count).sum() / spread if spread > 0 else STEEPEST, NO_SLOPE)
        fitted = (y + slope * d) / count
        heights = np.full(len(has_weights), fitted.min(initial=0.0))
        heights[has_weights] = fitted
        horizons = (heights - np.log(self.precision.floor) - FIT_MARGIN) / slope
        is_level = np.array_equal(self.least[head][has_weights], self.largest[head][has_weights])
        if is_level and (count > 2).any():  # with no bias, a row's weights all hold or all vanish
            horizons[has_weights] = np.inf
        return horizons

    def is_multiple(self, weights: Floats, times: int, of: Floats) -> Bools:
        return np.abs(weights - times * of) <= ROUNDINGS * self.precision.eps * weights

    def level_rows(self) -> Bools:
        """(batch, heads, queries): the rows that show no bias."""
        return self.is_multiple(self.largest, 1, self.least) | (self.total == 0)


def counted_twice(box: Kernel, bias: Bias) -> list[str]:
    """A head whose rows are level, but for some weights that are double the others."""
    keys, level = bias.keys, bias.level_rows()
    has_three_keys = bias.sums[:, :, 0] > 2  # any two weights could be a slope
    doubled = ~level & bias.is_multiple(bias.largest, 2, bias.least) & has_three_keys
    suspects = doubled & (level | doubled | ~has_three_keys).all(axis=2, keepdims=True)
    if not suspects.any():
        return []
    b, h, query = np.argwhere(suspects)[0]
    row = np.hstack([box.weights(0.0, 0.0, block)[b, h, query] for block in box.given.blocks(keys)])
    least = row.min(where=row > 0, initial=np.inf)
    once, twice = (bias.is_multiple(row, times, least) for times in (1, 2))
    if not twice.any() or not (once | twice | (row == 0)).all():
        return []
    return [
        f"batch row {b}, head {h}: a key is counted twice in rows"
        f" {spans_text(runs(doubled[b, h]))}, e.g. {box.query_text(b, query)} reads key"
        f" {keys[twice][0]} twice"
    ]
