"""The question from a token's side: when it is lost, and how much must be replayed."""

from collections.abc import Sequence

import numpy as np

from .intervals import Spans, complement, span, union
from .layers import Causal, Window
from .limits import MAX_CONTEXT, MAX_SCATTERED, whole_number
from .stacks import all_to_all, dilated, sinks

# How far ahead a token is followed. Dilations scatter its readers, so they try short spans first.
AHEAD = 2**60
AHEAD_IF_DILATED = (2**8, 2**12, 2**16, 2**19, MAX_SCATTERED)


def _near_readers(layer: Causal, spans: Spans, last: int) -> Spans:
    """The positions up to `last` that read any of these, sinks and strides aside."""
    if layer.dilation == 1:
        return np.array([(lo, min(layer.last_reader(hi), last)) for lo, hi in spans.tolist()])
    # Being read is reading, in a mirror.
    taps = Window(layer.last_reader(0) // layer.dilation + 1, dilation=layer.dilation)
    return last - taps.reads(last - spans[::-1, ::-1], last + 1)[::-1, ::-1]


def _readers(stack: Sequence[Causal], token: int, last: int) -> tuple[Spans, bool]:
    """The outputs up to `last` that the token reaches, and whether it reaches all later ones."""
    spans, endless = span(token, token), False
    for layer in stack:
        readers = _near_readers(layer, spans, last)
        if layer.stride:
            multiples = spans[:, 0] + -spans[:, 0] % layer.stride  # the first from each start on
            kept = multiples[multiples <= spans[:, 1]]
            if len(kept):
                readers = union(readers, span(kept[0], last))
                endless = True
        spans = union(readers)
    return spans, endless


def lost_at(stack: Sequence[Causal], token: int) -> int | None:
    """The first output position that is blind to this token, or None if there is none."""
    token = whole_number("token", token, 0, MAX_CONTEXT - 1)
    if token < sinks(stack) or all_to_all(stack):
        return None
    for ahead in AHEAD_IF_DILATED if dilated(stack) else [AHEAD]:
        spans, endless = _readers(stack, token, token + ahead)
        blind = complement(spans - token, ahead)
        if len(blind):
            return token + int(blind[0, 0])
        if endless:
            return None
    raise ValueError(f"with dilations, a token is followed for {MAX_SCATTERED:,} positions at most")


def replay(support: Spans, sinks: int, i: int) -> int:
    """How many of the latest tokens cover all of output i's support, beside the sinks."""
    starts = support[support[:, 1] >= sinks, 0]
    return i + 1 - max(int(starts[0]), sinks) if len(starts) else 0
