"""The two routes that need only integers: the formula, and sets pushed back through the layers."""

from collections.abc import Sequence

from .intervals import Spans, span, union
from .layers import Layer


def formula(w: int, sinks: int, depth: int, i: int) -> Spans:
    """[0, S-1] and [i - (w-1)L, i], clipped to [0, i]."""
    return union(span(0, min(sinks - 1, i)), span(max(0, i - (w - 1) * depth), i))


def sources(stack: Sequence[Layer], spans: Spans, n: int) -> Spans:
    """The inputs that can reach any of these outputs."""
    for layer in reversed(stack):
        spans = layer.reads(spans, n)
        if spans[0, 1] - spans[0, 0] == n - 1:  # the whole context: nothing is left to add
            break
    return spans


def support(stack: Sequence[Layer], n: int, i: int) -> Spans:
    """The inputs that can reach output i."""
    return sources(stack, span(i, i), n)


def direct(stack: Sequence[Layer], n: int, i: int) -> Spans:
    """What position i reads itself, in any layer, with no other position as a relay."""
    spans = span(i, i)
    for layer in set(stack):
        spans = union(spans, layer.reads(span(i, i), n))
    return spans
