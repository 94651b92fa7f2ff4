"""The caller's own arrays, with their strides and padding, beside fresh copies of their values."""

import numpy as np

from ...core.arrays import host, lent, like
from ...core.intervals import Bools, Floats
from ..inputs import non_finite_rows
from ..precision import ROUNDINGS, Precision, shares_off
from .allowed import Allowed
from .calls import Kernel, first_index, rows_text
from .comparison import OWN
from .noise import Sample, root_mean_square

# Of an output's size: misread memory changes all of it. Less is left to the comparison of values.
MOST_SLACK = 0.5


class OwnArrays:
    """The kernel's outputs for the very arrays that the caller gave."""

    def __init__(self, box: Kernel, allowed: Allowed) -> None:
        self.box = box
        arrays = [host(x) for x in box.given.arrays]
        nans = [non_finite_rows(x) for x in arrays]
        self.has_nan = any(x.any() for x in nans)
        self.values = Sample(*map(_with_zeros, arrays, nans))
        self.outputs = output_as_given(box)
        self.on_copies = box.finite(box(*self.values), OWN)

        by_a_key = _readers(allowed, nans[1] | nans[2])
        self.reads_nan = by_a_key | (nans[0] & ~box.ignored)
        # 0 times NaN is NaN, so a key that is in use may also spoil the rows that mask it.
        by_key_head = by_a_key.reshape(*box.given.keys_shape[:2], -1).any(axis=2, keepdims=True)
        is_near = by_key_head.repeat(box.given.group, axis=1)
        self.spoilt = self.reads_nan | (is_near & non_finite_rows(self.outputs))
        self.outputs[self.spoilt] = self.on_copies[self.spoilt]

    def unspoilt(self, outputs: Floats) -> Floats:
        """Another call's outputs for these arrays, but for the rows that their NaN has reached."""
        return np.where(self.spoilt[..., None], self.outputs, outputs)

    def caveats(self) -> list[str]:
        if not self.spoilt.any():
            return []
        rows = rows_text(self.spoilt, np.arange(self.box.given.queries))
        return [f"a NaN or infinity in {OWN} reaches these rows, so they went unchecked: {rows}"]

    def layout_faults(self, precision: Precision) -> list[str]:
        """Whether the output for the arrays as given is the output for fresh copies too."""
        # Another layout may take another order of sums, and large scores magnify that.
        scores = max(1.0, root_mean_square(self.values.q) * root_mean_square(self.values.k))
        slack = min(2 * ROUNDINGS * precision.eps * scores, MOST_SLACK)
        if not (wrong := shares_off(self.outputs, self.on_copies) > slack).any():
            return []
        row = first_index(wrong)
        place = self.box.row_text(row)
        if self.has_nan and non_finite_rows(self.outputs)[row]:
            return [f"NaN or infinity leaks from padding or masked positions, e.g. into {place}"]
        return [
            f"{place} has one output for your arrays, with their strides, and another for fresh"
            " copies"
        ]


def _with_zeros(x: Floats, positions: Bools) -> Floats:
    """x itself if there are none, to save a copy."""
    return np.where(positions[..., None], 0, x) if positions.any() else x


def _readers(allowed: Allowed, keys: Bools) -> Bools:
    """The rows that may read any of these keys, which are shaped as k's."""
    given = allowed.given
    rows = np.zeros(given.rows_shape, dtype=bool)
    for block in given.blocks(np.flatnonzero(keys.any(axis=(0, 1)))):
        for (b, h), pairs in allowed.by_head(np.arange(given.queries), block):
            rows[b, h] |= (pairs & keys[b, given.key_head(h), block]).any(axis=1)
    return rows


def output_as_given(box: Kernel) -> Floats:
    """For the caller's very arrays, which are put back if the kernel writes to them."""
    arrays = box.given.arrays
    before = [host(x).copy() for x in arrays]
    try:
        return box.call(*map(lent, arrays))
    finally:
        for x, saved in zip(arrays, before, strict=True):
            if not np.array_equal(host(x), saved, equal_nan=True):  # the kernel wrote to it
                lent(x)[...] = like(x, saved)
