"""Calling a kernel. With a one-hot v, its output is its attention weights, exactly."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from inspect import ismethod
from typing import Any

import numpy as np

from ...core.arrays import Array, finfo, host, like, no_grad
from ...core.intervals import Bools, Floats, Ints, runs
from ...describe import counted, spans_text
from ..inputs import blank_table, non_finite_rows
from ..messages import READS, attempt, failure
from .given import SWAPPED, Given

KernelFunction = Callable[[Any, Any, Any], Any]
Row = tuple[int, ...]  # a batch row, a query head and a query
NO_SET = -1


def first_index(flags: Bools) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(flags.argmax(), flags.shape)))


def rows_text(rows: Bools, queries: Ints) -> str:
    """Of these (batch, heads, queries) rows, the first head's in full, and a count of the rest."""
    b, h, _ = first_index(rows)
    own = spans_text(runs(np.bincount(queries[rows[b, h]]) > 0))
    text = f"batch row {b}, head {h}, queries {own}"
    if others := rows.sum() - rows[b, h].sum():
        text += f", and {counted(others, 'row')} in other heads"
    return text


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function of q, k and v, called on arrays like the caller's."""

    f: KernelFunction
    given: Given
    ignored: Bools  # (batch, heads, queries): the rows whose outputs are taken as 0
    first_positions: Ints  # of each batch row's query 0
    is_reference: bool = False

    def __post_init__(self) -> None:
        if not callable(self.f):
            raise ValueError(f"{self.name} must be a function of q, k and v")

    @property
    def name(self) -> str:
        return "the reference" if self.is_reference else "the kernel"

    def is_same(self, other: "Kernel") -> bool:
        """A method is a new object at each mention. Other callables may have any `==`."""
        return self.f is other.f or (ismethod(self.f) and self.f == other.f)

    def query_text(self, b: int, query: int) -> str:
        return READS.row_name(query, query + self.first_positions[b])

    def row_text(self, row: Row) -> str:
        b, h, query = row
        return f"batch row {b}, head {h}: {self.query_text(b, query)}"

    def _returned(self, q: Array, k: Array, v: Array) -> Array:
        with no_grad(q), np.errstate(all="ignore"):
            out = attempt(self.name, self.f, q, k, v) if self.is_reference else self.f(q, k, v)
        if isinstance(out, tuple | list) and out:  # such as (out, lse)
            out = out[0]
        shape, due = tuple(getattr(out, "shape", ())), (*self.given.rows_shape, self.given.width)
        if shape != due:
            hint = SWAPPED if shape == (due[0], due[2], due[1], due[3]) else ""
            found = f"shape {shape}" if shape else f"a {type(out).__name__}"
            raise ValueError(f"{self.name} must return an array of shape {due}, not {found}{hint}")
        if "float" not in str(out.dtype):
            raise ValueError(f"{self.name} must return floats, not {out.dtype}")
        return out

    @cached_property
    def output_type(self) -> Any:
        """The limits of the float type that the function returns."""
        return finfo(self._returned(*(like(x, 0.0) for x in self.given.arrays)))

    @property
    def eps_of_types(self) -> float:
        """One rounding, in the coarsest of the types that it takes and returns."""
        return max(self.given.eps, float(self.output_type.eps))

    def call(self, q: Array, k: Array, v: Array) -> Floats:
        """The output for these very arrays."""
        values: Floats = host(self._returned(q, k, v)).astype(self.given.dtype)
        values[self.ignored] = 0
        return values

    def __call__(self, *values: Any) -> Floats:
        """The output for q, k and v with these values, in new arrays like the caller's."""
        pairs = zip(self.given.arrays, values, strict=True)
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
        return self(q, k, sets[..., None] == np.arange(self.given.width))

    def sums(self, q: Any, k: Any) -> Floats:
        """(batch, heads, queries): what each row's weights sum to."""
        return self(q, k, 1)[..., 0]

    def weights(self, q: Any, k: Any, keys: Ints, run: int = 1) -> Floats:
        """(batch, heads, queries, runs): the weight on each run of one block's keys."""
        features = np.arange(len(keys)) // run
        v = np.zeros((self.given.n, self.given.width), self.given.noise_dtype)
        v[keys, features] = 1
        return self(q, k, v)[..., : features[-1] + 1]


def probe_kernel(
    kernel: KernelFunction, q: Array, k: Array, v: Array, *, inputs: Iterable[int] | None = None
) -> Floats:
    """The weights at q = k = 0, of shape (batch, heads, queries, keys); 0 for any key not tried."""
    given = Given(q, k, v)
    given.keys_to_try(None)  # the result has every key, so it must fit whatever is tried
    no_rows = np.zeros(given.rows_shape, dtype=bool)
    box = Kernel(kernel, given, no_rows, np.full(given.batch, given.n - given.queries))
    weights = blank_table((*given.rows_shape, given.n), given.dtype)
    for block in given.blocks(given.keys_to_try(inputs)):
        weights[..., block] = box.weights(0.0, 0.0, block)
    return weights
