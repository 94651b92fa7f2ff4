"""The caller's own arrays, with their strides and padding, beside fresh copies of their values."""

import numpy as np

from ...core.arrays import host, lent, like
from ...core.intervals import Bools, Floats
from ..precision import ROUNDINGS, Precision, shares_off
from .allowed import Allowed
from .calls import Kernel, first_index, row_text
from .noise import Sample, root_mean_square

OWN = "your own arrays"
MOST_SLACK = 0.5  # of an output's size; misread memory changes all of it


def _spoilt(x: Floats) -> Bools:
    return np.asarray(~np.isfinite(x).all(axis=3))


def reads_nan(allowed: Allowed) -> bool:
    """Whether the caller's arrays hold NaN or infinity where even a right kernel would read it."""
    box = allowed.box
    q, k, v = (_spoilt(host(x)) for x in box.arrays)
    keys = k | v
    for block in box.blocks(np.flatnonzero(keys.any(axis=(0, 1)))):
        for (b, h), pairs, _ in allowed.by_head(block):
            if (pairs & keys[b, box.key_head(h), block]).any():
                return True
    return bool((q & ~box.ignored).any())


def finite_values(box: Kernel) -> Sample:
    """The caller's values, with 0 at each position that holds a NaN or infinity."""
    return Sample(*(np.where(_spoilt(x)[..., None], 0, x) for x in map(host, box.arrays)))


def _output_as_given(box: Kernel) -> Floats:
    before = [host(x).copy() for x in box.arrays]
    try:
        return box.call(*map(lent, box.arrays))
    finally:
        for x, saved in zip(box.arrays, before, strict=True):
            if not np.array_equal(host(x), saved, equal_nan=True):  # the kernel wrote to it
                lent(x)[...] = like(x, saved)


def layout_faults(box: Kernel, values: Sample, precision: Precision) -> list[str]:
    own = _output_as_given(box)
    # Another layout may take another order of sums, and large scores magnify that.
    scores = max(1.0, root_mean_square(values.q) * root_mean_square(values.k))
    slack = min(2 * ROUNDINGS * precision.eps * scores, MOST_SLACK)
    wrong = shares_off(own, box.finite(box(*values), OWN)) > slack
    if not wrong.any():
        return []
    row = first_index(wrong)
    if _spoilt(own)[row] and any(_spoilt(host(x)).any() for x in box.arrays):
        return [
            f"NaN or infinity leaks from padding or masked positions, e.g. into {row_text(row)}."
            " A weight of 0 does not remove it"
        ]
    return [
        f"{row_text(row)} has one output for your arrays and another for fresh copies of them, as"
        " when a kernel ignores the strides of a view"
    ]
