"""Choosing the ways to feed a sequence, and the inputs to change, for a step and for a model.

An edge is a length at which a window or a cache first leaves out a key.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.intervals import Ints
from ..core.layers import Layer
from ..core.stacks import sinks
from . import schedules
from .fading import FEWEST_AT_A_DISTANCE
from .schedules import (
    CHUNK_TOKENS,
    FEW_TOKENS,
    SHORT_PREFILL,
    Call,
    Schedule,
    first_turn,
    in_pieces,
)

EVERY_PLACE_UP_TO = 128  # positions. The cost is their square, so a longer x gets a choice.
SPREAD = 16  # places, evenly spread, in that choice
START = 23  # first positions, which are all cut at however long x is
CHUNK_SIZES = (2, 3, 4, 8, 16, 64, 256)  # beside CHUNK_TOKENS
RUN_UP = 70  # tokens that are decoded before an edge: enough to end a page that a long prompt began
INPUTS_BETWEEN = 10  # that are changed to see the reach, beside those at the ends and the edges


@dataclass(frozen=True)
class Plan:
    baseline: Schedule  # which each of the others is held against
    others: list[Schedule]
    places: Ints  # the inputs that are most worth changing


class Planner:
    """Ways to feed n tokens, in only such calls as the code takes.

    They are laid out in units of `multiple_of` tokens, and `_allowed` turns them into tokens.
    """

    def __init__(
        self,
        n: int,
        chunked: bool,
        longest: int | None = None,
        unit: int = 1,
        has_trim: bool = False,
    ) -> None:
        self.chunked = chunked
        self.unit = unit
        self.has_trim = has_trim
        self.has_longest = longest is not None
        self.n, self.longest = n // unit, (longest or n) // unit

    def for_a_step(self, stack: Sequence[Layer]) -> Plan:
        """A step's calls are taken to be cheaper than a model's, so it is fed in more ways. A stack
        only adds to them."""
        tokens = self.n * self.unit
        places = _places_to_try(tokens)
        ways = self._in_every_way(self.n, places)
        ways += self._in_every_way(min(START, self.n), np.arange(START * self.unit))
        ways += [self.whole_decode(), *self._allowed([schedules.long_chat(self.n)])]
        for edge in (edge for edge in edges_of(stack) if edge < tokens):
            ways += self.at_edges([edge])
            for prompt in (edge - 1, edge, edge + 1):
                ways += self._in_every_way(self.n, np.array([prompt]))
        baseline = self._in_tokens(in_pieces(self.n, 1 if self.has_longest else self.n))
        others = [x for x in _without_beginnings(ways) if x != baseline[: len(x)]]
        return Plan(baseline, others, np.union1d(places, inputs_to_change(tokens, stack)))

    def whole_decode(self) -> Schedule:
        """A short prompt, and then single tokens to the end."""
        return self._decoding_after(min(SHORT_PREFILL, self.longest))

    def fewest_calls(self) -> Schedule:
        if self.chunked:
            return self._in_tokens(in_pieces(self.n, self.longest))
        return self._decoding_after(self.longest)

    def at_places(self, n: int, cuts: list[int]) -> list[Schedule]:
        """Of the first n: a prompt up to each cut, then single tokens, one call or a chat."""
        longest = self.longest
        ways = schedules.prefill_then(n, cuts, 1, longest)
        ways += schedules.prefill_then(n, cuts, longest, longest)
        ways += schedules.conversations(n, cuts, longest)
        return self._allowed([*ways, in_pieces(n, min(CHUNK_TOKENS, longest))])

    def at_edges(self, edges: Iterable[int]) -> list[Schedule]:
        n, ways = self.n, [schedules.several_turns(self.n)]
        for edge in (math.ceil(tokens / self.unit) for tokens in edges):
            ways += schedules.through_an_edge(n, edge, RUN_UP) + schedules.around_an_edge(n, edge)
        return self._allowed(ways)

    def across_edges(self, edges: Iterable[int]) -> list[Schedule]:
        """Only the few tokens on either side of each."""
        crossings = (schedules.through_an_edge(self.n, edge, FEW_TOKENS) for edge in edges)
        return self._allowed(x for ways in crossings for x in ways)

    def _in_every_way(self, n: int, places: Ints) -> list[Schedule]:
        longest = self.longest
        cuts = sorted(cut for cut in {*(places // self.unit).tolist(), longest} if 0 < cut < n)
        ways = [in_pieces(n, size) for size in (*CHUNK_SIZES, longest) if size <= longest]
        ways += schedules.mixed_sizes(n, cuts, longest)
        if self.has_trim:
            ways += schedules.with_drafts(n, cuts, longest)
        return self.at_places(n, cuts) + self._allowed(ways)

    def _decoding_after(self, prompt: int) -> Schedule:
        return self._in_tokens(schedules.cut_at(self.n, *range(prompt, self.n), self.n))

    def _allowed(self, ways: Iterable[Schedule]) -> list[Schedule]:
        """Each way once, with no call that is too long, and only as far as `chunked` lets it go."""
        ways = map(self._within_longest, ways)
        if not self.chunked:
            ways = map(first_turn, ways)
        return [self._in_tokens(x) for x in dict.fromkeys(ways)]

    def _within_longest(self, schedule: Schedule) -> Schedule:
        parts = [(x,) if x.drafts else in_pieces(x.tokens, self.longest) for x in schedule]
        return tuple(call for part in parts for call in part)

    def _in_tokens(self, schedule: Schedule) -> Schedule:
        return tuple(Call(call.tokens * self.unit, call.drafts * self.unit) for call in schedule)

    def is_decoding(self, schedule: Schedule) -> bool:
        """Whether chunked=False allows it."""
        return all(call.tokens + call.drafts == self.unit for call in schedule[1:])

    def ends_in_a_chunk(self, schedule: Schedule) -> bool:
        """Whether its last call is one that chunked=False leaves out."""
        return not self.is_decoding(schedule[-2:])


def edges_of(stack: Iterable[Layer]) -> list[int]:
    """How many keys each bounded layer holds when it is full; and how many without its sinks, as
    code may forget them."""
    return sorted({x.extent + more for x in stack if x.extent for more in (0, x.sinks)})


def inputs_to_change(n: int, stack: Sequence[Layer]) -> Ints:
    """Every output is looked at, so one early input shows a window's far edge. A chunk's shows in
    the inputs on either side of it."""
    early = sinks(stack) + np.arange(-1, FEWEST_AT_A_DISTANCE)
    sides = [edge + step for edge in edges_of(stack) for step in (-1, 0)]
    spread = np.linspace(0, n - 1, INPUTS_BETWEEN + 2, dtype=np.int64)
    return np.unique(np.clip([*early, *sides, *spread], 0, n - 1))


def _places_to_try(n: int) -> Ints:
    """Every position; or for a long x, those where caches tend to turn over, and a spread."""
    if n <= EVERY_PLACE_UP_TO:
        return np.arange(n)
    marks = [0, n - 2, *2 ** np.arange(n.bit_length())]
    places = np.union1d(np.add.outer(marks, (-1, 0, 1)), np.linspace(0, n - 1, SPREAD, dtype=int))
    return places[(places >= 0) & (places < n)]


def _without_beginnings(ways: list[Schedule]) -> list[Schedule]:
    """A way that is only the beginning of another is tried with that one."""
    ways = list(dict.fromkeys(ways))
    return [x for x in ways if not any(len(y) > len(x) and y[: len(x)] == x for y in ways)]
