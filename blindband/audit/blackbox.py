"""The probed route: replace one input of a black box, and see which outputs move."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from ..core.arrays import Array, is_from, like, no_grad
from ..core.intervals import Bools, Floats, Ints
from ..core.limits import whole_number
from .fading import SHRINK
from .inputs import (
    PADDING,
    Replacer,
    Values,
    as_rows,
    blank_table,
    holds_ids,
    non_finite_rows,
    positions_to_try,
    segment_ids,
    sequence_values,
)
from .pairs import in_parts
from .precision import check_atol, check_repeats, gaps, precision_between

Function = Callable[[Any], Array]
MAX_CELLS = 2**36  # of probe's result, a byte each


class BlackBox:
    """f and its input."""

    def __init__(
        self,
        f: Function,
        x: Array,
        atol: float,
        *,
        segments: Array = None,
        any_length: bool = False,
    ) -> None:
        self.x_as_given = sequence_values(x, segments)
        self.x = np.nan_to_num(self.x_as_given, posinf=0, neginf=0)  # those are only in padding
        if not callable(f):
            raise ValueError("f must be a function")
        check_atol(atol)
        self.f = f
        self.given = x
        self.atol = atol
        self.n = len(self.x)
        self.ids = segment_ids(segments, self.n)
        self.any_length = any_length
        self.output_length = None if any_length else self.n
        self.rng = np.random.default_rng(0)

    def _call(self, x: Values) -> Array:
        """f gets the kind of array that x was."""
        if not (is_from("torch", self.given) or is_from("jax", self.given)):
            return self.f(x)
        with no_grad(self.given):
            return self.f(like(self.given, x))

    def _any_output(self, x: Values) -> Floats:
        """f(x), of shape (outputs, features). f gets a copy, so it may write to it."""
        y = self._call(x.copy())
        has_a_batch = tuple(getattr(y, "shape", ()))[:2] == (1, self.n)
        out = as_rows(y, self.n if has_a_batch else None, "f")
        if self.output_length not in (None, len(out)):
            advice = "" if self.any_length else ". For a function that changes it, use probe"
            raise ValueError(
                f"f must return an array of length {self.output_length}, not {len(out)}{advice}"
            )
        self.output_length = len(out)
        out[np.flatnonzero(self.ids == PADDING)] = 0.0
        return out

    def output(self, x: Values) -> Floats:
        out = self._any_output(x)
        if not np.isfinite(out).all():
            raise ValueError(
                f"f returned NaN or infinity in output {non_finite_rows(out).argmax()}"
            )
        return out

    def moved_by_spoilt_padding(self) -> Ints:
        """The outputs that change when the padding holds the NaN or infinity that it came with."""
        if np.isfinite(self.x_as_given).all():
            return np.arange(0)
        with np.errstate(all="ignore"):  # f's own
            moves = gaps(self._any_output(self.x_as_given), self.base).max(axis=1)
        return np.flatnonzero(~(moves <= self.atol))

    @cached_property
    def base(self) -> Floats:
        return self.output(self.x)

    @cached_property
    def rounding(self) -> Floats:
        """About the least move that each output can show."""
        other = self.x.copy()  # x itself may be round numbers, which use few bits
        other[0] = Replacer(self.x, self.rng)(other[0])
        precision = precision_between(self.given, np.vstack([self.base, self.output(other)]))
        return np.maximum(precision.least_moves(self.base), self.atol)

    def moves(self, attempt: int, cols: Ints) -> Floats:
        """[i, c]: how far output i moves when input cols[c] is replaced; 0 if by atol or less."""
        start, base = self.x, self.base
        if attempt and not holds_ids(self.x):
            start = (self.x / SHRINK**attempt).astype(self.x.dtype)
            base = self.output(start)
        replace = Replacer(start, self.rng)
        moves = np.empty((len(base), len(cols)), order="F")  # it is written and read by column
        self._check_repeats(start, base)
        for c, j in enumerate(cols):
            x = start.copy()
            x[j] = replace(x[j])
            moves[:, c] = gaps(self.output(x), base).max(axis=1)
        self._check_repeats(start, base)
        moves[moves <= self.atol] = 0.0
        return moves

    def _check_repeats(self, x: Values, base: Floats) -> None:
        advice = "Turn off dropout and reset any cache, or set atol above that"
        check_repeats("f", base, self.output(x), self.atol, advice)


def probe(f: Function, x: Array, atol: float = 0.0, inputs: Iterable[int] | None = None) -> Bools:
    """[i, j] says that output i moved by more than atol with input j; False for any j not tried.

    f may return more or fewer positions than x has.
    """
    box = BlackBox(f, x, atol, any_length=True)
    cols = positions_to_try(inputs, box.n, outputs=len(box.base))
    whole_number("the length of x times that of f(x)", box.n * len(box.base), most=MAX_CELLS)
    moved = blank_table((len(box.base), box.n), bool)
    for part in in_parts(len(box.base), len(cols)):
        moved[:, cols[part]] = box.moves(0, cols[part]) > 0
    return moved
