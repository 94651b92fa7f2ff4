"""The measured Jacobian beside the exact support: blind, underflow or disagreement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from . import tiled_jacobian
from .exact import support
from .intervals import Floats, Spans, holds, runs, union
from .layers import TINY, Layer
from .limits import whole_number

# One layer's weights and norm cannot take a gradient larger than this through float64's floor.
NEAR_UNDERFLOW = 1e-280
MAX_SEED = 2**64
LEAST_ROPE, MOST_ROPE = 1e-9, 1e18  # angles stay finite, at any context


@dataclass(frozen=True)
class Measured:
    values: Floats  # influence at positions 0..i
    support: Spans  # where it is a normal float64
    underflow: Spans  # reachable, but faded to zero or subnormal
    disputed: Spans  # where the Jacobian and the exact route disagree

    def within(self, spans: Spans) -> Floats:
        return self.values[holds(spans, np.arange(len(self.values)))]


def check_options(seed: int, rope: float | None) -> None:
    whole_number("seed", seed, 0, MAX_SEED)
    if rope is not None and not (isinstance(rope, Real) and LEAST_ROPE <= rope <= MOST_ROPE):
        raise ValueError(
            f"the RoPE scale must be a number from {LEAST_ROPE:g} to {MOST_ROPE:g}, not {rope!r}"
        )


def measure(stack: Sequence[Layer], n: int, i: int, seed: int, rope: float | None) -> Measured:
    """Compute the Jacobian of output i, and hold it against the exact route."""
    x, weights = tiled_jacobian.draw(len(stack), n, seed)
    gradients = tiled_jacobian.gradients(stack, x, weights, i, rope)
    return verdict((tiled_jacobian.frobenius(n, rows, g) for rows, g in gradients), stack, n, i)


def safe_from_underflow(layer: Layer, above: Floats) -> Spans:
    """The inputs whose gradient cannot underflow, given its norms at the layer's output.

    An input inherits from its strongest reader, less the decay over the distance between them.
    """
    strong = above >= NEAR_UNDERFLOW
    if not strong.any():
        return runs(strong)
    if layer.decay == 1:
        return layer.reads(runs(strong), len(above))
    rows = np.flatnonzero(strong)
    steps = (np.log(NEAR_UNDERFLOW) - np.log(above[rows])) / np.log(layer.decay)
    return union(np.column_stack([rows - np.minimum(steps, rows).astype(np.int64), rows]))


def verdict(levels: Iterable[Floats], stack: Sequence[Layer], n: int, i: int) -> Measured:
    """Sort each zero into blind, underflow or disagreement.

    `levels` holds the influence at each layer's input, from the top layer down.
    """
    positions = np.arange(n)
    values = (positions == i).astype(np.float64)
    lost = np.zeros(n, dtype=bool)  # zeros that underflow cannot explain
    for layer, below in zip(reversed(stack), levels, strict=True):
        due = holds(safe_from_underflow(layer, values), positions)
        if lost.any():  # what a missing gradient would have passed on is missing too
            due |= holds(layer.reads(runs(lost), n), positions)
        lost = due & (below < TINY)
        values = below
    reachable = holds(support(stack, n, i), positions)
    visible = values >= TINY
    disputed = np.where(reachable, lost, values != 0.0)
    underflow = reachable & ~visible & ~disputed
    return Measured(values[: i + 1], runs(visible), runs(underflow), runs(disputed))


def distance_99(values: Floats, sinks: int) -> int:
    """How far back 99% of the influence lies, the sinks aside."""
    rest = np.cumsum(values[sinks:][::-1])
    return int(rest.searchsorted(0.99 * rest[-1])) if len(rest) else 0
