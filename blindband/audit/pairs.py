"""Which (output, input) pairs should be connected, and which were seen to be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..core.exact import support
from ..core.intervals import Bools, Floats, Ints, holds
from ..core.layers import Layer
from .inputs import PADDING, places

PAIRS_IN_A_PART = 2**24  # 128 MB of moves


@dataclass(frozen=True)
class Expected:
    rows: Ints  # the outputs' positions
    cols: Ints  # the positions of the inputs tried
    ids: Ints  # every position's segment
    pairs: Bools  # (rows, cols): the input can reach the output

    @property
    def future(self) -> Bools:
        return self.rows[:, None] < self.cols

    @property
    def is_blind_to_some_past(self) -> bool:
        ids = self.ids[self.cols]
        own = (self.ids[self.rows, None] == ids) & (ids != PADDING)
        return bool((own & ~self.future & ~self.pairs).any())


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


def in_parts(outputs: int, inputs: int) -> list[Ints]:
    """The columns of a table of pairs, in parts that fit in memory. Each is an even sample."""
    count = min(math.ceil(outputs * inputs / PAIRS_IN_A_PART), inputs)
    return [np.arange(first, inputs, count) for first in range(count)]


class Reachable:
    """The pairs that the exact route connects, with each segment as a sequence of its own."""

    def __init__(self, stack: Sequence[Layer], ids: Ints, cols: Ints) -> None:
        self.ids = ids
        self.cols = cols
        self.bits = np.zeros((len(ids), math.ceil(len(cols) / 8)), dtype=np.uint8)
        place = places(ids)[cols]
        for segment in np.unique(ids[ids != PADDING]):
            rows, own = np.flatnonzero(ids == segment), ids[cols] == segment
            for at, row in enumerate(rows):
                self.bits[row] = np.packbits(own & holds(support(stack, len(rows), at), place))

    def part(self, columns: Ints) -> Expected:
        byte, bit = np.divmod(columns, 8)  # packbits puts the first column in the highest bit
        pairs = self.bits[:, byte] & (0b1000_0000 >> bit).astype(np.uint8)
        return Expected(np.arange(len(self.ids)), self.cols[columns], self.ids, pairs != 0)


def expected_pairs(stack: Sequence[Layer], ids: Ints, cols: Ints) -> Expected:
    return Reachable(stack, ids, cols).part(np.arange(len(cols)))
