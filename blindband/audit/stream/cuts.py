"""Choosing the ways to cut a step's sequence into calls."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from ...core.intervals import Ints
from ...core.layers import Layer
from .. import schedules
from ..edges import (
    PAST_AN_EDGE,
    around_an_edge,
    cut_at,
    edges_of,
    inputs_to_change,
    through_an_edge,
)
from ..schedules import FEW_TOKENS, Call, Schedule, first_turn, in_pieces, prefill_then
from .steps import Stream

EVERY_PLACE_UP_TO = 128  # positions. The cost is their square, so a longer x gets a choice.
SPREAD = 16  # places, evenly spread, in that choice
CHUNK_SIZES = (2, 3, 4, 5, 8, 16, 64, 256)
EVERY_INPUT_UP_TO = 1024  # positions, if x is fed in one call: the reach takes a call for each
BY_EDGES_PAST = 256  # positions. A longer x is cut only at the stack's edges, if it has any,
START = 24  # and in every way over this many first positions.


class Cuts:
    """The baseline, which every other schedule is held against; the others; and the inputs to
    change. They are laid out in units of `multiple_of` tokens."""

    def __init__(self, stream: Stream, stack: Sequence[Layer], chunked: bool) -> None:
        self.stream = stream
        self.chunked = chunked
        self.n, self.longest = stream.n // stream.unit, stream.longest // stream.unit
        edges = [edge for edge in edges_of(stack) if 1 < edge < stream.n]
        if edges and stream.n > BY_EDGES_PAST:
            self.places = inputs_to_change(stream.n, stack)
            baseline = in_pieces(self.n, self.longest if chunked or not stream.has_longest else 1)
            ways = self._everywhere(min(START, self.n), np.arange(START))
            ways += self._at_the_edges([-(-edge // stream.unit) for edge in edges])
        else:
            self.places = _places_to_try(stream.n, stack)
            baseline = in_pieces(self.n, 1 if stream.has_longest else self.n)
            ways = self._everywhere(self.n, self.places // stream.unit)
        is_cheap = not stream.has_longest and stream.n <= EVERY_INPUT_UP_TO
        self.inputs = np.arange(stream.n) if is_cheap else self.places
        self.baseline = self._in_tokens(baseline)
        in_tokens = map(self._in_tokens, dict.fromkeys(ways))
        self.others = [x for x in in_tokens if x != self.baseline[: len(x)]]

    def _in_tokens(self, schedule: Schedule) -> Schedule:
        unit = self.stream.unit
        return tuple(Call(call.tokens * unit, call.drafts * unit) for call in schedule)

    def _everywhere(self, n: int, places: Ints) -> list[Schedule]:
        longest = self.longest
        cuts = sorted(cut for cut in {*places.tolist(), longest} if 0 < cut < n)
        ways = prefill_then(n, cuts, 1, longest) + prefill_then(n, cuts, longest, longest)
        ways += [in_pieces(n, size) for size in CHUNK_SIZES if size <= longest]
        ways += [in_pieces(n, longest), *schedules.mixed_sizes(n, cuts, longest)]
        ways += schedules.conversations(n, cuts, longest)
        if self.stream.trim:
            ways += schedules.with_drafts(n, cuts, longest)
        return ways if self.chunked else [first_turn(x) for x in ways]

    def _at_the_edges(self, edges: list[int]) -> list[Schedule]:
        """Decoding also crosses each power of 2, where a buffer tends to grow."""
        n = self.n
        powers = [2**bits for bits in range(START.bit_length(), n.bit_length())]
        ways = [cut_at(n, *range(x - FEW_TOKENS, x + FEW_TOKENS)) for x in powers]
        for edge in edges:
            ways += through_an_edge(n, edge) + around_an_edge(n, edge)
            if self.stream.trim:
                end, prompt = min(edge + PAST_AN_EDGE, n), max(edge - FEW_TOKENS, 0)
                cuts = range(prompt + 1, edge + 2)
                ways += schedules.with_drafts(end, cuts, self.longest, prompt)
        if not self.chunked:
            ways = [first_turn(x) for x in ways]
        if not self.chunked and self.longest < n:  # only single tokens can reach a far edge
            ways = [x for x in ways if x[0].tokens <= self.longest]
            return [*ways, (Call(self.longest), *in_pieces(n - self.longest, 1))]
        return [self._within_longest(x) for x in ways]

    def _within_longest(self, schedule: Schedule) -> Schedule:
        parts = [(x,) if x.drafts else in_pieces(x.tokens, self.longest) for x in schedule]
        return tuple(call for part in parts for call in part)

    def advice_on_sizes(self, raised: Collection[Schedule]) -> str:
        """The argument that would leave out each schedule on which step raised, if one would."""
        if all(x != first_turn(x) for x in raised):
            return ". Single tokens do run: if only they may follow the prompt, pass chunked=False"
        ran = [self.baseline, *(x for x in self.others if x not in raised)]
        unit = math.gcd(*(call.tokens for schedule in ran for call in schedule))
        if unit < self.stream.n and all(any(call.tokens % unit for call in x) for x in raised):
            return f". Only multiples of {unit} tokens ran: if that is meant, pass multiple_of="
        return ""


def _places_to_try(n: int, stack: Sequence[Layer]) -> Ints:
    """Every position; or for a long x, those where caches tend to turn over, and a spread."""
    if n <= EVERY_PLACE_UP_TO:
        return np.arange(n)
    marks = [0, n - 2, *2 ** np.arange(n.bit_length())]
    for layer in set(stack):
        extent = layer.extent or 0
        marks += [layer.sinks, extent, layer.sinks + extent]
    places = np.union1d(np.add.outer(marks, (-1, 0, 1)), np.linspace(0, n - 1, SPREAD, dtype=int))
    return places[(places >= 0) & (places < n)]
