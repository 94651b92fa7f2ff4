"""With q = k = 0 and a one-hot v, a kernel's output is its attention weights, exactly."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Array, finfo, host, like, no_grad
from ..core.intervals import Floats, Ints
from .blackbox import chosen

Function = Callable[[Any, Any, Any], Any]
MAX_WEIGHTS = 2**31
LAYOUT = "(batch, heads, positions, features)"
SWAPPED = f"; are positions and heads swapped? The order is {LAYOUT}"


class Kernel:
    """A kernel and its arguments. Every call gets new arrays of the same kind."""

    def __init__(self, f: Function, q: Array, k: Array, v: Array) -> None:
        self.f, self.templates = f, (q, k, v)
        if not callable(f):
            raise ValueError("the kernel must be a function of q, k and v")
        for name, x in zip("qkv", self.templates, strict=True):
            shape, kind = tuple(getattr(x, "shape", ())), getattr(x, "dtype", type(x).__name__)
            if len(shape) != 4 or 0 in shape or "float" not in str(kind):
                raise ValueError(f"{name} must be floats of shape {LAYOUT}, not {kind} {shape}")
        (self.batch, self.heads, self.queries, _), (_, self.groups, self.n, _) = q.shape, k.shape
        self.rows: Ints = np.arange(self.n - self.queries, self.n)  # the queries' positions
        shapes = f"q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        self.swapped = SWAPPED * (self.groups > self.n)
        if k.shape[:3] != v.shape[:3] or len(q) != len(k):
            raise ValueError(f"{shapes}: all share a batch, and k and v their heads and positions")
        if self.queries > self.n:
            raise ValueError(f"{shapes}: there are more queries than keys{SWAPPED}")
        if self.heads % self.groups:
            hint = SWAPPED * (self.groups > min(self.heads, self.n))
            raise ValueError(f"{shapes}: the key heads do not divide the query heads{hint}")
        self.eps = max(float(finfo(x).eps) for x in self.templates)
        self.dtype: Any = np.float64 if self.eps < 1e-10 else np.float32

    def __call__(self, *values: NDArray[Any]) -> Floats:
        q, _, v = self.templates
        with no_grad(q):
            out = self.f(*map(like, self.templates, values))
        shape, due = tuple(getattr(out, "shape", ())), (*q.shape[:3], v.shape[3])
        if shape != due:
            hint = SWAPPED * (shape == (due[0], due[2], due[1], due[3]))
            found = f"shape {shape}" if shape else f"a {type(out).__name__}"
            raise ValueError(f"the kernel must return one array of shape {due}, not {found}{hint}")
        return host(out).astype(self.dtype)

    def keys(self, inputs: Iterable[int] | None) -> Ints:
        return chosen(inputs, self.n, self.batch * self.heads * self.queries, MAX_WEIGHTS)

    def weights(self, cols: Ints, slot: tuple[int | slice, ...] = (slice(None),) * 2) -> Floats:
        """(batch, heads, queries, cols), for the keys in one slot of batch and key head, or all."""
        q, k, v = (np.zeros(x.shape, self.dtype) for x in self.templates)
        weights, width = np.empty((*q.shape[:3], len(cols)), self.dtype), v.shape[3]
        for start in range(0, len(cols), width):
            block = cols[start : start + width]
            v[:] = 0
            v[slot][..., block, np.arange(len(block))] = 1
            weights[..., start : start + width] = self(q, k, v)[..., : len(block)]
        return weights


def probe_kernel(
    kernel: Function, q: Array, k: Array, v: Array, *, inputs: Iterable[int] | None = None
) -> Floats:
    """The weights at q = k = 0, of shape (batch, heads, queries, keys); 0 for any key not tried."""
    box = Kernel(kernel, q, k, v)
    every = box.keys(None)  # the result has every key, so it must fit whatever is tried
    if inputs is None:
        return box.weights(every)
    weights, cols = np.zeros((*q.shape[:3], box.n), box.dtype), box.keys(inputs)
    weights[..., cols] = box.weights(cols)
    return weights
