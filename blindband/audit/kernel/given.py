"""The caller's q, k and v, and their sizes."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np

from ...core.arrays import Array, check_supported, finfo
from ...core.intervals import Ints
from ..inputs import positions_to_try
from ..precision import FLOAT16, FLOAT32

Head = tuple[int, int]  # a batch row, and a query head
MAX_WEIGHTS = 2**31  # batch x heads x queries x keys tried: minutes to read
LAYOUT = "(batch, heads, positions, features)"
SWAPPED = f"; are positions and heads swapped? The order is {LAYOUT}"


class Given:
    def __init__(self, q: Array, k: Array, v: Array) -> None:
        _check_shapes(q, k, v)
        self.arrays = (q, k, v)
        self.batch, self.heads, self.queries, self.key_width = map(int, q.shape)
        _, self.key_heads, self.n, self.width = map(int, v.shape)
        self.every_head: list[Head] = list(product(range(self.batch), range(self.heads)))
        self.rows_shape = (self.batch, self.heads, self.queries)
        self.keys_shape = (self.batch, self.key_heads, self.n)
        self.group = self.heads // self.key_heads  # query heads to a key head
        self.swapped_hint = SWAPPED if self.key_heads > self.n else ""
        self.eps = max(float(finfo(x).eps) for x in self.arrays)
        self.dtype: Any = np.float64 if self.eps < FLOAT32.eps else np.float32
        self.noise_dtype: Any = np.float16 if self.eps >= FLOAT16.eps else np.float32  # less memory

    def key_head(self, h: int) -> int:
        return h // self.group

    def keys_to_try(self, inputs: Iterable[int] | None) -> Ints:
        return positions_to_try(inputs, self.n, self.batch * self.heads * self.queries, MAX_WEIGHTS)

    def blocks(self, keys: Ints, run: int = 1) -> Iterator[Ints]:
        """As many keys at a time as one call can read, in runs of this many to a feature."""
        step = self.width * run
        return (keys[start : start + step] for start in range(0, len(keys), step))


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    for name, x in zip("qkv", (q, k, v), strict=True):
        check_supported(name, x)
        shape, kind = tuple(getattr(x, "shape", ())), getattr(x, "dtype", type(x).__name__)
        if len(shape) != 4 or 0 in shape or "float" not in str(kind):
            raise ValueError(f"{name} must be floats of shape {LAYOUT}, not {kind} {shape}")
    _, heads, queries, _ = q.shape
    _, key_heads, n, _ = k.shape
    shapes = f"q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
    if k.shape[:3] != v.shape[:3] or len(q) != len(k):
        raise ValueError(f"{shapes}: all share a batch, and k and v their heads and positions")
    if queries > n:
        hint = SWAPPED if heads <= key_heads else ""
        raise ValueError(f"{shapes}: there are more queries than keys{hint}")
    if heads % key_heads:
        hint = SWAPPED if key_heads > min(heads, n) else ""
        raise ValueError(f"{shapes}: the key heads do not divide the query heads{hint}")
