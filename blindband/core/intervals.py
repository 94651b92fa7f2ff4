"""Sets of positions, held as inclusive (lo, hi) intervals: sorted, and merged where they touch."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]
Spans = NDArray[np.int64]  # (count, 2), one interval a row


def span(lo: int, hi: int) -> Spans:
    return np.array([[lo, hi]], dtype=np.int64)


def union(*parts: ArrayLike) -> Spans:
    """The positions from 0 on that lie in any of the intervals given."""
    # Starts and ends can be sorted apart: a gap is where every interval begun so far has ended.
    ends: Spans = np.sort(np.concatenate(parts, dtype=np.int64), axis=0, kind="stable")
    ends = ends.ravel()
    keep = np.ones(len(ends), dtype=bool)
    keep[1:-1:2] = keep[2::2] = ends[2::2] > ends[1:-1:2] + 1
    spans = ends[keep].reshape(-1, 2)
    return np.maximum(spans[np.searchsorted(spans[:, 1], 0) :], 0)


def complement(spans: Spans, last: int) -> Spans:
    """The positions of [0, last] that spans leaves out."""
    lo = np.append(0, spans[:, 1] + 1)
    hi = np.minimum(np.append(spans[:, 0] - 1, last), last)
    return np.column_stack([lo, hi]).compress(lo <= hi, axis=0)


def runs(flags: Bools) -> Spans:
    """The positions where flags is true."""
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return changes.astype(np.int64).reshape(-1, 2) - (0, 1)


def holds(spans: Spans, positions: Ints) -> Bools:
    """For each position, whether it lies in spans."""
    begun, ended = spans[:, 0].searchsorted(positions, "right"), spans[:, 1].searchsorted(positions)
    return begun > ended


def size(spans: Spans) -> int:
    return int((spans[:, 1] - spans[:, 0] + 1).sum())
