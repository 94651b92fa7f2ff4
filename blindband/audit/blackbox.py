"""The probed route: replace one input of a black box, and see which outputs move."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.arrays import Array, host, is_from, like, no_grad
from ..core.intervals import Bools, Floats, Ints
from ..core.layers import whole
from .faults import segment_ids

Function = Callable[[Any], Array]
MAX_PROBED = 2**30  # outputs x inputs tried
MAX_SQUARE = 2**18


def chosen(inputs: Iterable[int] | None, n: int, outputs: int, limit: int = MAX_PROBED) -> Ints:
    """The positions to try, sorted. Too many are refused before they are listed."""
    name, most = "outputs x inputs tried (see inputs=)", limit // outputs
    given = range(n) if inputs is None else inputs if isinstance(inputs, Iterable) else []
    tried = set[int]()
    for j in given:
        tried.add(whole("each of inputs", j, -n, n - 1) % n)
        if len(tried) > most:
            raise ValueError(f"{name} must be {limit:,} at most: try {most:,} inputs or fewer")
    if not tried:
        raise ValueError("inputs must list at least one position")
    return np.array(sorted(tried))


class BlackBox:
    """f and its input, with the positions to try."""

    def __init__(
        self,
        f: Function,
        x: Array,
        atol: float,
        inputs: Iterable[int] | None,
        segments: Array = None,
    ) -> None:
        if isinstance(x, tuple) and any(len(getattr(part, "shape", ())) > 1 for part in x):
            raise ValueError("x is a tuple, not one array; for q, k and v, use assert_kernel")
        self.f, self.x, self.atol = f, host(x), atol
        self.template = x if is_from("torch", x) or is_from("jax", x) else None
        if not callable(f) or not (isinstance(atol, Real) and 0 <= atol < np.inf):
            raise ValueError("f must be a function, and atol a number of 0 or more")
        if not np.can_cast(self.x.dtype, np.clongdouble) or not np.isfinite(self.x).all():
            raise ValueError(
                f"x must hold finite floats or integer token ids ({self.x.dtype} given)"
            )
        if not self.x.size or self.x.shape[:1] < (2,):
            raise ValueError(
                f"x has shape {self.x.shape}: it needs 2 or more positions on axis 0, and no batch"
            )
        n = len(self.x)
        self.n: int = n
        self.inputs: Ints = chosen(inputs, n, n)
        self.segments: Ints = segment_ids(segments, n)
        self.ids: bool = self.x.dtype.kind in "biu"
        self.rng: np.random.Generator = np.random.default_rng(0)
        self.bits: int = 0  # every significand bit that an output has used

    def _call(self, x: NDArray[Any]) -> NDArray[Any]:
        """f gets the kind of array that x was, unless it turns out to take only NumPy's."""
        if self.template is None:
            return host(self.f(x))
        try:
            with no_grad(self.template):
                return host(self.f(like(self.template, x)))
        except Exception:
            with suppress(Exception):
                y, self.template = host(self.f(x)), None
                return y
            raise

    def output(self, x: NDArray[Any]) -> Floats:
        """f(x) as a float64 copy of shape (n, features)."""
        y = self._call(x)
        if y.shape[:1] != (self.n,) or not y.size or not np.can_cast(y.dtype, np.clongdouble):
            raise ValueError(
                f"f must return one array of numbers, of length {self.n} like x, with positions"
                f" on axis 0; it returned {y.dtype} of shape {y.shape}"
            )
        wide = np.complex128 if y.dtype.kind == "c" else np.float64
        out = np.array(y, dtype=wide, order="C").reshape(self.n, -1).view(np.float64)
        out[self.segments < 0] = 0.0
        if not np.isfinite(out).all():
            raise ValueError("f returned NaN or infinity; is that padding? See segments=")
        if (out != out.round()).any():  # whole numbers say nothing about precision
            self.bits |= int(np.bitwise_or.reduce(out.view(np.uint64), axis=None))
        return out

    def rounding(self) -> Floats:
        """About the least move that each output can show, whatever dtype f hands back."""
        lowest = self.bits & -self.bits  # float32 values, say, leave the last 29 bits clear
        eps = 2.0 ** (max((b for b in (29, 42, 45) if lowest >> b), default=0) - 52)
        if self.x.dtype.kind == "f":
            eps = max(eps, float(np.finfo(self.x.dtype).eps))
        floor: Floats = eps * np.abs(self.output(self.x.copy())).mean(axis=1)
        return np.maximum(floor, max(self.atol, 1e-300))

    def moves(self, inputs: Ints, shrink: int = 1) -> Floats:
        """[i, c]: how far output i moves when inputs[c] is replaced. Floats are shrunk first."""
        start = self.x if self.ids else (self.x / shrink).astype(self.x.dtype)
        base, replace = self.output(start.copy()), self._replacer(start)
        moves = np.empty((self.n, len(inputs)))
        self._check_repeats(start, base)
        for column, j in enumerate(inputs):
            x = start.copy()
            x[j] = replace(x[j])
            moves[:, column] = np.abs(self.output(x) - base).max(axis=1)
        self._check_repeats(start, base)
        return moves

    def _check_repeats(self, x: NDArray[Any], base: Floats) -> None:
        if (drift := np.abs(self.output(x.copy()) - base).max()) > self.atol:
            raise ValueError(
                f"f is not repeatable: two calls on the same x differ by {drift:.1e}."
                " Turn off dropout and reset any cache, or set atol above that"
            )

    def _replacer(self, x: NDArray[Any]) -> Callable[[Any], Any]:
        if self.ids:  # another id from x, as those are known to be valid
            ids = np.unique(x)
            if len(ids) == 1:
                return lambda old: np.where(old > 0, old.astype(np.int64) - 1, 1)
            return lambda old: ids[
                (ids.searchsorted(old) + self.rng.integers(1, len(ids), old.shape)) % len(ids)
            ]
        wide = x.real.astype(np.float64)
        scale = max(wide.std(), np.abs(wide).mean() / 4) or 1.0

        def across(old: Any) -> Any:
            """Each feature lands across the row's mean. A norm would undo a shift or scaling."""
            old = old.real.astype(np.float64)
            side = np.where(
                old == old.mean(), self.rng.choice([-1, 1], old.shape), old.mean() - old
            )
            return old.mean() + np.sign(side) * scale * self.rng.uniform(0.5, 1.5, old.shape)

        return across


def probe(f: Function, x: Array, atol: float = 0.0, inputs: Iterable[int] | None = None) -> Bools:
    """[i, j] says that output i moved by more than atol with input j; False for any j not tried."""
    box = BlackBox(f, x, atol, inputs)
    whole("for an (n, n) result, the length of x", box.n, most=MAX_SQUARE)
    moved = np.zeros((box.n, box.n), dtype=bool)
    moved[:, box.inputs] = box.moves(box.inputs) > atol
    return moved
