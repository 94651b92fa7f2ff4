"""The caller's own arrays, with their strides and padding, beside fresh copies of their values."""

import numpy as np

from ...core.arrays import host, lent, overwrite
from ...core.intervals import Bools, Floats
from ..precision import ROUNDINGS, Precision, shares_off
from .allowed import Allowed
from .blame import first_index
from .noise import root_mean_square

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


def layout_faults(allowed: Allowed, precision: Precision) -> list[str]:
    box = allowed.box
    values = [host(x).copy() for x in box.arrays]
    try:
        own = box.call(*map(lent, box.arrays))
    finally:
        for x, saved in zip(box.arrays, values, strict=True):
            if not np.array_equal(host(x), saved, equal_nan=True):  # the kernel wrote to it
                overwrite(x, saved)
    was_spoilt = any(_spoilt(x).any() for x in values)
    for x in values:
        x[_spoilt(x)] = 0

    # Another layout may take another order of sums, and large scores magnify that.
    scores = max(1.0, root_mean_square(values[0]) * root_mean_square(values[1]))
    slack = min(2 * ROUNDINGS * precision.eps * scores, MOST_SLACK)
    wrong = shares_off(own, box.finite(box(*values))) > slack
    if not wrong.any():
        return []
    b, h, query = row = first_index(wrong)
    if was_spoilt and _spoilt(own)[row]:
        return [
            f"batch row {b}, head {h}: NaN or infinity leaks from padding or masked positions, e.g."
            f" into query {query}. A weight of 0 does not remove it"
        ]
    return [
        f"batch row {b}, head {h}: query {query} has one output for your arrays and another for"
        " fresh copies of them, as when a kernel ignores the strides of a view"
    ]
