"""Which (output, input) pairs should be connected, and which were seen to be."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.exact import support
from ..core.intervals import Bools, Floats, Ints, holds
from ..core.layers import Layer
from .inputs import PADDING, places


@dataclass(frozen=True)
class Expected:
    rows: Ints  # the outputs' positions
    cols: Ints  # the positions of the inputs tried
    ids: Ints  # every position's segment
    pairs: Bools  # (rows, cols): the input can reach the output

    @property
    def future(self) -> Bools:
        return self.rows[:, None] < self.cols


@dataclass(frozen=True)
class Found:
    expected: Expected
    sizes: Floats  # (rows, cols): the move or the weight; 0 where none was seen
    cut: Bools  # the expected pairs that were not seen, though they would have been easy to see

    @property
    def seen(self) -> Bools:
        return self.sizes != 0

    @property
    def extra(self) -> Bools:
        return self.seen & ~self.expected.pairs

    @property
    def missing(self) -> Bools:
        return self.expected.pairs & ~self.seen

    @property
    def faded(self) -> Bools:
        return self.missing & ~self.cut

    @property
    def wrong(self) -> bool:
        return bool(self.extra.any() or self.cut.any())


def expected_pairs(stack: Sequence[Layer], ids: Ints, cols: Ints) -> Expected:
    """By the exact route, with each segment as a sequence of its own."""
    place = places(ids)[cols]
    pairs = np.zeros((len(ids), len(cols)), dtype=bool)
    for segment in np.unique(ids[ids != PADDING]):
        rows, own = np.flatnonzero(ids == segment), ids[cols] == segment
        for at, row in enumerate(rows):
            pairs[row] = own & holds(support(stack, len(rows), at), place)
    return Expected(np.arange(len(ids)), cols, ids, pairs)
