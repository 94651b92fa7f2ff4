"""How much work measuring a Jacobian would be, before any of it is done."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from .intervals import size, span
from .layers import Attention, Layer
from .limits import check_memory, whole_number
from .tiled_jacobian import TILE, D, touched_from

# The largest measurement: each of these is a few GB, or many minutes.
MAX_POSITIONS = 2**21
MAX_ACTIVATIONS = 2**25
MAX_PAIRS = 2**36

STATE_BYTES = 8 * D  # of one position. Its gradient is D times that.
INDEX_BYTES = 8
FORWARD_COPIES = 8  # of a layer's states at once: its input, the norm, q, k, v and the output
BACKWARD_COPIES = 3  # of a layer's gradient at once: above it, below it, and one on the way

# Work is counted in query-key pairs scored going forward. These were fitted to timings.
PER_LAYER = 100_000  # NumPy's overhead, however short the context
PER_POSITION = 150  # a norm and three projections
BACKWARD = 10  # going backward costs this many times as much as going forward


def width(layer: Layer, n: int) -> int:
    """How many positions the layer touches for one query, at most or near it."""
    if isinstance(layer, Attention):
        return len(layer.keys(np.arange(max(0, n - TILE), n), n))
    return min(layer.extent or 1, n)  # a recurrence takes one step a position


def memory(stack: Sequence[Layer], n: int, i: int) -> int:
    """About the most bytes that measuring holds at once."""
    sizes = [len(rows) for rows in touched_from(stack, n, i)]
    kept = (STATE_BYTES + INDEX_BYTES) * sum(sizes)
    forward = STATE_BYTES * FORWARD_COPIES * n
    backward = STATE_BYTES * (2 * n + D * BACKWARD_COPIES * sizes[-1])
    return kept + max(forward, backward)


def check_size(stack: Sequence[Layer], n: int, i: int) -> None:
    whole_number("to measure the Jacobian, context", n, most=MAX_POSITIONS)
    whole_number("to measure the Jacobian, context x depth", n * len(stack), most=MAX_ACTIVATIONS)
    pairs = sum(n * width(layer, n) * count for layer, count in Counter(stack).items())
    whole_number("to measure the Jacobian, the number of query-key pairs", pairs, 0, MAX_PAIRS)
    check_memory("measuring this Jacobian", memory(stack, n, i))


def affordable(stacks: Sequence[Sequence[Layer]], n: int, i: int, budget: float) -> bool:
    """Whether measuring these is no more work than scoring `budget` query-key pairs."""
    work = 0
    for stack in stacks:
        live = span(i, i)  # the positions that have a gradient
        for layer in reversed(stack):
            work += PER_LAYER + PER_POSITION * n
            if work > budget:
                return False
            work += width(layer, n) * (n + BACKWARD * size(live))
            live = layer.reads(live, n)
            work += BACKWARD * PER_POSITION * size(live)
    return work <= budget
