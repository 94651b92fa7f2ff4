"""How far rounding can take each row of an output from the answer."""

from collections.abc import Callable

import numpy as np

from ...core.arrays import least_number
from ...core.intervals import Bools, Floats
from ..inputs import PADDING
from ..precision import ROUNDINGS, Precision, shares_off, sizes_of
from .allowed import Allowed
from .noise import Sample, jiggled

# A jiggle moves two keys that nearly tie far enough apart about one time in three.
JIGGLES, JIGGLES_TO_BE_SURE = 8, 32


class Slack:
    """The most that rounding explains, as a share of each row's size. It has two parts:

    direct   the roundings of the weights and the output, and the weights too small to be held
    sway     how far the answer moves when k and v are changed by about a rounding. That is far
             where large scores nearly tie, or where the values cancel
    """

    def __init__(
        self,
        allowed: Allowed,
        answer: Callable[[Sample], Floats],
        sample: Sample,
        expected: Floats,
        precision: Precision,
    ) -> None:
        self.answer = answer
        self.sample = sample
        self.expected = expected
        self.eps = precision.eps
        lost = precision.floor * _sum_of_values(allowed, sample.v)
        lost += least_number(allowed.box.arrays[2])
        self.direct = ROUNDINGS * (precision.eps + lost / sizes_of(expected))

    def exceeded(self, shares: Floats, part: float = 1, jiggles: int = JIGGLES) -> Bools:
        """The rows that are off by more than this part of the slack."""
        rng, wrong = np.random.default_rng(0), shares > part * self.direct
        for _ in range(jiggles):
            if not wrong.any():
                break
            sway = shares_off(self.answer(jiggled(self.sample, self.eps, rng)), self.expected)
            sway = np.nan_to_num(sway, posinf=0)
            wrong &= shares > part * (self.direct + 2 * sway)  # kernel and answer may each sway
        return wrong


def _sum_of_values(allowed: Allowed, v: Floats) -> Floats:
    """(batch, heads, 1): how far an output moves if every weight is off by up to 1.

    Errors that lean one way add up as |Σv|, and random ones as sqrt(Σv²).
    """
    box = allowed.box
    sums = np.zeros((box.batch, box.key_heads, 1))
    for b, key_head in np.ndindex(box.batch, box.key_heads):
        held = v[b, key_head, allowed.ids[b] != PADDING].astype(np.float64)
        sums[b, key_head] = (np.abs(held.sum(axis=0)) + np.linalg.norm(held, axis=0)).max()
    return sums.repeat(box.group, axis=1)
