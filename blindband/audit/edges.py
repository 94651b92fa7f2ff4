"""Where to spend the calls on a long sequence: at the edges, where a window first leaves out a key.

A fault of a mask or a cache shows there, so the cost follows the number of edges and not of tokens.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ..core.intervals import Ints
from ..core.layers import Layer
from ..core.stacks import sinks
from .fading import FEWEST_AT_A_DISTANCE
from .schedules import FEW_TOKENS, Call, Schedule

PAST_AN_EDGE = 19  # tokens that are fed after it: enough to wrap a small ring buffer twice
RUN_UP = 70  # tokens that are decoded before it: enough to cross the end of a page of 64
CHUNK_TOKENS = 5  # shares no factor with the usual block sizes
INPUTS_BETWEEN = 10  # that are changed to see the reach, beside those at the ends and the edges


def edges_of(stack: Iterable[Layer]) -> list[int]:
    """How many keys each bounded layer holds when it is full."""
    return sorted({layer.extent + layer.sinks for layer in stack if layer.extent})


def inputs_to_change(n: int, stack: Sequence[Layer]) -> Ints:
    """Every output is looked at, so one early input shows a window's far edge. A chunk's shows in
    the inputs on either side of it."""
    early = sinks(stack) + np.arange(-1, FEWEST_AT_A_DISTANCE)
    sides = [edge + step for edge in edges_of(stack) for step in (-1, 0)]
    spread = np.linspace(0, n - 1, INPUTS_BETWEEN + 2, dtype=np.int64)
    return np.unique(np.clip([*early, *sides, *spread], 0, n - 1))


def cut_at(n: int, *ends: int) -> Schedule:
    """The calls that end at these positions, as far as there are tokens."""
    return tuple(map(Call, np.diff(np.unique(np.clip([0, *ends], 0, n))).tolist()))


def through_an_edge(n: int, edge: int, run_up: int = RUN_UP) -> list[Schedule]:
    """A long prompt, and then the edge is passed in single tokens, in small chunks or in one."""
    end = edge + PAST_AN_EDGE
    return [
        cut_at(n, *range(edge - run_up, end + 1)),
        cut_at(n, *range(edge - CHUNK_TOKENS - 2, end, CHUNK_TOKENS)),
        cut_at(n, edge - 1, end),
    ]


def around_an_edge(n: int, edge: int) -> list[Schedule]:
    """Prompts that end near the edge and past it, chunks on a full cache, and conversations."""

    def decoding_from(start: int) -> range:
        return range(start, start + FEW_TOKENS + 1)

    last = decoding_from(n - FEW_TOKENS)
    return [
        *(cut_at(n, *decoding_from(prompt)) for prompt in (edge - 1, edge, edge + 1)),
        cut_at(n, *last),
        cut_at(n, edge + 1, edge + 3, edge + 6, edge + 7, n),
        cut_at(n, *decoding_from(2), *last),  # a long second turn
        cut_at(n, *decoding_from(edge - FEW_TOKENS), *decoding_from(edge), *last),
        cut_at(n, edge // 2, *last),  # a prompt in two halves
    ]
