"""The measured Jacobian beside the exact support: blind, underflow or disagreement."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from . import model
from .exact import support
from .intervals import Floats, Spans, holds, runs, size, span, union
from .layers import SSM, TINY, Layer

FADED = 1e-280  # one layer's weights and norm cannot take a larger gradient through float64's floor


@dataclass(frozen=True)
class Measured:
    values: Floats  # influence at positions 0..i
    support: Spans  # where it is a normal float64
    underflow: Spans  # reachable, but faded to zero or subnormal
    disputed: Spans  # where the Jacobian and the exact route disagree

    def within(self, spans: Spans) -> Floats:
        return self.values[holds(spans, np.arange(len(self.values)))]


def owed(layer: Layer, above: Floats) -> Spans:
    """The inputs whose gradient cannot underflow, given its norms at the layer's output.

    An input inherits from its strongest reader, less the decay over the distance between them.
    """
    strong = above >= FADED
    if not strong.any():
        return runs(strong)
    if not isinstance(layer, SSM) or layer.a == 1:
        return layer.reads(runs(strong), len(above))
    rows = np.flatnonzero(strong)
    steps = (np.log(FADED) - np.log(above[rows])) / np.log(layer.a)
    return union(np.column_stack([rows - np.minimum(steps, rows).astype(np.int64), rows]))


def judged(levels: Iterable[Floats], stack: Sequence[Layer], n: int, i: int) -> Measured:
    """Sort each zero into blind, underflow or disagreement.

    `levels` holds the influence at each layer's input, from the top layer down.
    """
    at = np.arange(n)
    values, lost = (at == i).astype(np.float64), np.zeros(n, dtype=bool)
    for layer, below in zip(reversed(stack), levels, strict=True):
        due = holds(owed(layer, values), at)
        if lost.any():  # what a missing gradient would have passed on is missing too
            due |= holds(layer.reads(runs(lost), n), at)
        values, lost = below, due & (below < TINY)
    reachable, visible = holds(support(stack, n, i), at), values >= TINY
    disputed = np.where(reachable, lost, values != 0.0)
    underflow = reachable & ~visible & ~disputed
    return Measured(values[: i + 1], runs(visible), runs(underflow), runs(disputed))


def distance_99(values: Floats, sinks: int) -> int:
    """How far back 99% of the influence lies, the sinks aside."""
    rest = np.cumsum(values[sinks:][::-1])
    return int(rest.searchsorted(0.99 * rest[-1])) if len(rest) else 0


def affordable(stacks: Sequence[Sequence[Layer]], n: int, i: int, pairs: float) -> bool:
    """Whether measuring these is no more work than scoring that many query-key pairs.

    A position counts as 150 pairs, a layer as 100,000, and going backward as ten times forward.
    """
    for stack in stacks:
        live = span(i, i)
        for layer in reversed(stack):
            if (pairs := pairs - 150 * n - 100_000) < 0:
                return False
            rows, live = size(live), layer.reads(live, n)
            pairs -= model.width(layer, n) * (n + 10 * rows) + 1500 * size(live)
    return pairs >= 0
