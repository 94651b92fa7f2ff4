"""Calling a step function, and choosing the ways to cut its sequence into calls."""

import math
from collections.abc import Callable, Collection, Sequence, Sized
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array, like
from ...core.intervals import Floats, Ints
from ...core.layers import Layer
from ...core.limits import whole_number
from .. import schedules
from ..inputs import Replacer, Values, as_rows, sequence_values
from ..messages import CallFailed, attempt
from ..schedules import DRAFTS, Call, Schedule, call_by_call, in_pieces, prefill_then

Step = Callable[[Any, Any], tuple[Array, Any]]
Trim = Callable[[Any, int], Any]
EVERY_PLACE_UP_TO = 128  # positions. The cost is their square, so a longer x gets a choice.
SPREAD = 16  # places, evenly spread, in that choice
CHUNK_SIZES = (2, 3, 4, 5, 8, 16, 64, 256)


class Stream:
    """A step function, run over a sequence that has its draft tokens stored after its end."""

    def __init__(
        self, step: Step, x: Array, trim: Trim | None, longest: int | None, multiple_of: int
    ) -> None:
        if not callable(step) or not (trim is None or callable(trim)):
            raise ValueError("step(chunk, state) and trim(state, count) must be functions")
        values = sequence_values(x)
        self.step = step
        self.trim = trim
        self.template = x if hasattr(x, "dtype") else values
        self.n = len(values)
        self.unit = whole_number("multiple_of", multiple_of)
        if self.n % self.unit:
            raise ValueError(f"x has {self.n} positions, which is not a multiple of {self.unit}")
        self.longest = self.n if longest is None else whole_number("longest", longest, self.unit)
        # The schedule that all the others are held against.
        self.baseline = in_pieces(self.n, self.n if longest is None else self.unit)
        self.width: int | None = None  # of a row of outputs, once one has been seen
        replace = Replacer(values, np.random.default_rng(0))
        drafts = [replace(token) for token in values[: max(DRAFTS) * self.unit]]
        self.tokens = np.concatenate([values, np.array(drafts, values.dtype)])

    def given(self, tokens: Values) -> Array:
        """These tokens in the kind of array that x is."""
        return like(self.template[: len(tokens)], tokens)

    def advance(self, tokens: Values, start: int, call: Call, state: Any) -> tuple[Floats, Any]:
        chunk = tokens[np.r_[start : start + call.tokens, self.n : self.n + call.drafts]]
        result = attempt("step", self.step, self.given(chunk), state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"step must return (outputs, state), not a {type(result).__name__}")
        outputs, state = result
        if not (call.drafts and self.trim):
            return self.rows(outputs, "step"), state

        rows = as_rows(outputs, len(chunk), "with trim=, step")
        trimmed = attempt("trim", self.trim, state, call.drafts)
        if trimmed is None and state is not None:
            raise ValueError("trim must return the state, even if it changes it in place")
        return rows[: call.tokens], trimmed

    def rows(self, outputs: Array, who: str) -> Floats:
        """Any number of rows, all of one width. None stands for no rows."""
        if outputs is None or (isinstance(outputs, Sized) and not len(outputs)):
            return np.empty((0, 0))
        rows = as_rows(outputs, None, who)
        if self.width not in (None, rows.shape[1]):
            raise ValueError(
                f"{who} returned rows of {rows.shape[1]} numbers, after rows of {self.width}:"
                " positions must be on axis 0, with no batch"
            )
        self.width = rows.shape[1]
        return rows

    def pieces(self, schedule: Schedule, tokens: Values) -> list[Floats]:
        """The rows that each call returns."""
        calls = call_by_call(partial(self.advance, tokens), schedule)
        return [x.reshape(len(x), self.width or 0) for x in calls]

    def outputs(self, schedule: Schedule, tokens: Values) -> Floats:
        return np.concatenate(self.pieces(schedule, tokens))

    def schedules(self, places: Ints, chunked: bool) -> list[Schedule]:
        """All but the baseline. They are laid out in units of `multiple_of` tokens."""
        n, longest, unit = self.n // self.unit, self.longest // self.unit, self.unit
        cuts = sorted({*(places // unit).tolist(), min(longest, n)} - {0, n})
        ways = prefill_then(n, cuts, 1, longest) + prefill_then(n, cuts, longest, longest)
        ways += [in_pieces(n, size) for size in CHUNK_SIZES if size <= longest]
        ways += [in_pieces(n, longest), *schedules.mixed_sizes(n, cuts, longest)]
        ways += schedules.conversations(n, cuts, longest)
        if self.trim:
            ways += schedules.with_drafts(n, cuts, longest)
        if not chunked:
            ways = [schedules.first_turn(x) for x in ways]
        in_tokens = (tuple(Call(c.tokens * unit, c.drafts * unit) for c in x) for x in ways)
        return [x for x in dict.fromkeys(in_tokens) if x != self.baseline[: len(x)]]

    def advice_on_longest(self) -> str:
        """For a step that raised on the baseline: whether smaller calls get through."""
        try:
            self.pieces(in_pieces(self.n, self.unit), self.tokens)
        except CallFailed:
            return ""
        return ". Smaller calls do run: if a call may take only so many tokens, pass longest="

    def advice_on_sizes(self, tried: Sequence[Schedule], raised: Collection[Schedule]) -> str:
        """The argument that would leave out each schedule on which step raised, if one would."""
        if all(x != schedules.first_turn(x) for x in raised):
            return ". Single tokens do run: if only they may follow the prompt, pass chunked=False"
        ran = [self.baseline, *(x for x in tried if x not in raised)]
        unit = math.gcd(*(call.tokens for schedule in ran for call in schedule))
        if unit < self.n and all(any(call.tokens % unit for call in x) for x in raised):
            return f". Only multiples of {unit} tokens ran: if that is meant, pass multiple_of="
        return ""


def places_to_try(n: int, stack: Sequence[Layer]) -> Ints:
    """Every position; or for a long x, those where caches tend to turn over, and a spread."""
    if n <= EVERY_PLACE_UP_TO:
        return np.arange(n)
    marks = [0, n - 2, *2 ** np.arange(n.bit_length())]
    for layer in set(stack):
        extent = layer.extent or 0
        marks += [layer.sinks, extent, layer.sinks + extent]
    places = np.union1d(np.add.outer(marks, (-1, 0, 1)), np.linspace(0, n - 1, SPREAD, dtype=int))
    return places[(places >= 0) & (places < n)]
