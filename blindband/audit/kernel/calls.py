"""Calling a kernel. With a one-hot v, its output is its attention weights, exactly."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from ...core.arrays import Array, check_supported, finfo, host, like, no_grad
from ...core.intervals import Bools, Floats, Ints
from ..inputs import non_finite_rows, positions_to_try
from ..messages import READS, attempt, failure
from ..precision import FLOAT16, FLOAT32

KernelFunction = Callable[[Any, Any, Any], Any]
Head = tuple[int, int]  # a batch row, and a query head
Row = tuple[int, ...]  # a batch row, a query head and a query
MAX_WEIGHTS = 2**31  # batch x heads x queries x keys tried: minutes to read, and 8 GB to hold
LAYOUT = "(batch, heads, positions, features)"
SWAPPED = f"; are positions and heads swapped? The order is {LAYOUT}"
NO_SET = -1


def first_index(flags: Bools) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


class Kernel:
    """A kernel and its arguments."""

    def __init__(self, f: KernelFunction, q: Array, k: Array, v: Array, is_reference: bool) -> None:
        self.is_reference = is_reference
        self.name = "the reference" if is_reference else "the kernel"
        if not callable(f):
            raise ValueError(f"{self.name} must be a function of q, k and v")
        _check_shapes(q, k, v)
        self.f = partial(attempt, self.name, f) if is_reference else f
        self.arrays = (q, k, v)
        self.batch, self.heads, self.queries, self.key_width = map(int, q.shape)
        _, self.key_heads, self.n, self.width = map(int, v.shape)
        self.every_head: list[Head] = list(product(range(self.batch), range(self.heads)))
        self.keys_shape = (self.batch, self.key_heads, self.n)
        self.group = self.heads // self.key_heads  # query heads to a key head
        self.swapped_hint = SWAPPED if self.key_heads > self.n else ""
        self.eps = max(float(finfo(x).eps) for x in self.arrays)
        self.dtype: Any = np.float64 if self.eps < FLOAT32.eps else np.float32
        self.noise_dtype: Any = np.float16 if self.eps >= FLOAT16.eps else np.float32  # less memory
        # An audit sets these two from its mask, segments and lengths.
        self.ignored: Bools = np.zeros((self.batch, self.heads, self.queries), dtype=bool)
        self.first_positions: Ints = np.full(self.batch, self.n - self.queries)  # of each query 0

    def query_text(self, b: int, query: int) -> str:
        return READS.row_name(query, query + self.first_positions[b])

    def row_text(self, row: Row) -> str:
        b, h, query = row
        return f"batch row {b}, head {h}: {self.query_text(b, query)}"

    def key_head(self, h: int) -> int:
        return h // self.group

    def keys_to_try(self, inputs: Iterable[int] | None) -> Ints:
        return positions_to_try(inputs, self.n, self.batch * self.heads * self.queries, MAX_WEIGHTS)

    def blocks(self, keys: Ints, run: int = 1) -> Iterator[Ints]:
        """As many keys at a time as one call can read, in runs of this many to a feature."""
        step = self.width * run
        return (keys[start : start + step] for start in range(0, len(keys), step))

    def call(self, q: Array, k: Array, v: Array) -> Floats:
        """The output for these very arrays, with 0 for the queries that are ignored."""
        with no_grad(q), np.errstate(all="ignore"):
            out = self.f(q, k, v)
        if isinstance(out, tuple | list) and out:  # such as (out, lse)
            out = out[0]
        shape = tuple(getattr(out, "shape", ()))
        due = (self.batch, self.heads, self.queries, self.width)
        if shape != due:
            hint = SWAPPED if shape == (due[0], due[2], due[1], due[3]) else ""
            given = f"shape {shape}" if shape else f"a {type(out).__name__}"
            raise ValueError(f"{self.name} must return an array of shape {due}, not {given}{hint}")
        values: Floats = host(out).astype(self.dtype)
        values[self.ignored] = 0
        return values

    def __call__(self, *values: Any) -> Floats:
        """The output for q, k and v with these values, in new arrays like the caller's."""
        pairs = zip(self.arrays, values, strict=True)
        return self.call(*(like(x, own) for x, own in pairs))

    def non_finite(self, output: Floats) -> list[str]:
        rows = non_finite_rows(output)
        return [f"{self.row_text(first_index(rows))} is NaN or infinite"] if rows.any() else []

    def finite(self, output: Floats, inputs: str) -> Floats:
        """NaN from finite inputs is a kernel's fault. From a reference, it leaves no answer."""
        __tracebackhide__ = True
        if not (lines := self.non_finite(output)):
            return output
        title = f"{self.name} returns NaN or infinity for {inputs}"
        if self.is_reference:
            raise ValueError(f"{title}: {lines[0]}")
        raise failure([title, *lines])

    def shares(self, q: Any, k: Any, sets: Ints) -> Floats:
        """Feature c of the output is the weight on all the keys whose set is c."""
        return self(q, k, sets[..., None] == np.arange(self.width))

    def weights(self, q: Any, k: Any, keys: Ints, run: int = 1) -> Floats:
        """(batch, heads, queries, runs): the weight on each run of one block's keys."""
        features = np.arange(len(keys)) // run
        v = np.zeros((self.n, self.width), self.noise_dtype)
        v[keys, features] = 1
        return self(q, k, v)[..., : features[-1] + 1]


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


def probe_kernel(
    kernel: KernelFunction, q: Array, k: Array, v: Array, *, inputs: Iterable[int] | None = None
) -> Floats:
    """The weights at q = k = 0, of shape (batch, heads, queries, keys); 0 for any key not tried."""
    box = Kernel(kernel, q, k, v, is_reference=False)
    box.keys_to_try(None)  # the result has every key, so it must fit whatever is tried
    weights = np.zeros((box.batch, box.heads, box.queries, box.n), box.dtype)
    for block in box.blocks(box.keys_to_try(inputs)):
        weights[..., block] = box.weights(0.0, 0.0, block)
    return weights
