"""The caller's own arrays, with their strides and padding, beside fresh copies of their values."""

import numpy as np

from ...core.arrays import host, lent, like
from ...core.intervals import Floats
from ..inputs import non_finite_rows
from ..precision import ROUNDINGS, Precision, shares_off
from .allowed import Allowed
from .calls import Kernel, first_index
from .comparison import OWN
from .noise import Sample, root_mean_square

# Of an output's size: misread memory changes all of it. Less is left to the comparison of values.
MOST_SLACK = 0.5


def reads_nan(allowed: Allowed) -> bool:
    """Whether the caller's arrays hold NaN or infinity where even a right kernel would read it."""
    box = allowed.box
    q, k, v = (non_finite_rows(host(x)) for x in box.arrays)
    keys = k | v
    for block in box.blocks(np.flatnonzero(keys.any(axis=(0, 1)))):
        for (b, h), pairs in allowed.by_head(np.arange(box.queries), block):
            if (pairs & keys[b, box.key_head(h), block]).any():
                return True
    return bool((q & ~box.ignored).any())


def finite_values(box: Kernel) -> Sample:
    """The caller's values, with 0 at each position that holds a NaN or infinity."""
    return Sample(*(np.where(non_finite_rows(x)[..., None], 0, x) for x in map(host, box.arrays)))


def output_as_given(box: Kernel) -> Floats:
    before = [host(x).copy() for x in box.arrays]
    try:
        return box.call(*map(lent, box.arrays))
    finally:
        for x, saved in zip(box.arrays, before, strict=True):
            if not np.array_equal(host(x), saved, equal_nan=True):  # the kernel wrote to it
                lent(x)[...] = like(x, saved)


def layout_faults(box: Kernel, values: Sample, own: Floats, precision: Precision) -> list[str]:
    """Whether `own`, the output for the arrays as given, is the output for fresh copies too."""
    # Another layout may take another order of sums, and large scores magnify that.
    scores = max(1.0, root_mean_square(values.q) * root_mean_square(values.k))
    slack = min(2 * ROUNDINGS * precision.eps * scores, MOST_SLACK)
    wrong = shares_off(own, box.finite(box(*values), OWN)) > slack
    if not wrong.any():
        return []
    row = first_index(wrong)
    place = box.row_text(row)
    if any(non_finite_rows(host(x)).any() for x in box.arrays) and non_finite_rows(own)[row]:
        return [f"NaN or infinity leaks from padding or masked positions, e.g. into {place}"]
    return [
        f"{place} has one output for your arrays, with their strides, and another for fresh copies"
    ]
