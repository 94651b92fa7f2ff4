"""The question from a token's side: when it is lost, and how much must be replayed."""

from collections.abc import Iterable, Sequence

import numpy as np

from .intervals import Spans, gaps, span, union
from .layers import (
    MAX_CONTEXT,
    MAX_SCATTERED,
    Causal,
    Layer,
    Mask,
    Window,
    all_to_all,
    listed,
    whole,
)
from .plan import sinks


def _readers(stack: Sequence[Causal], token: int, last: int) -> tuple[Spans, bool]:
    """The outputs up to `last` that the token reaches, and whether it reaches all later ones."""
    spans, endless = span(token, token), False
    for layer in stack:
        kept = []
        if isinstance(layer, Window) and layer.stride:
            multiples = spans[:, 0] + -spans[:, 0] % layer.stride
            kept = [span(j, last) for j in multiples[multiples <= spans[:, 1]][:1]]
            endless |= bool(kept)
        if isinstance(layer, Window) and layer.dilation > 1:  # being read is reading, in a mirror
            plain = Window(layer.w, dilation=layer.dilation)
            spans = last - plain.reads(last - spans[::-1, ::-1], last + 1)[::-1, ::-1]
        else:
            spans = np.array([(lo, min(layer.last_reader(hi), last)) for lo, hi in spans.tolist()])
        spans = union(spans, *kept)
    return spans, endless


def lost_at(stack: Iterable[Layer], token: int) -> int | None:
    """The first output position that is blind to this token, or None if there is none.

    Under a dilation, later outputs may reach the token again. Otherwise it is lost for good.
    """
    layers, token = listed(stack), whole("token", token, 0, MAX_CONTEXT - 1)
    causal = [layer for layer in layers if not isinstance(layer, Mask)]
    if len(causal) < len(layers):
        raise ValueError("lost_at cannot follow a Mask past any context; use reach")
    if token < sinks(layers) or all_to_all(layers):
        return None
    for ahead in (2**8, 2**12, 2**16, 2**19, MAX_SCATTERED) if dilated(layers) else (2**60,):
        spans, endless = _readers(causal, token, token + ahead)
        if len(blind := gaps(spans - token, ahead)):
            return token + int(blind[0, 0])
        if endless:
            return None
    raise ValueError(f"with dilations, a token is followed for {MAX_SCATTERED:,} positions at most")


def dilated(stack: Iterable[Layer]) -> bool:
    return any(isinstance(layer, Window) and layer.dilation > 1 for layer in stack)


def replay(support: Spans, sinks: int, i: int) -> int:
    """How many of the latest tokens cover all of output i's support, beside the sinks."""
    starts = support[support[:, 1] >= sinks, 0]
    return i + 1 - max(int(starts[0]), sinks) if len(starts) else 0
