"""The depth, window or stride that leaves no input of output i blind, and what a stack costs.

Adding a layer or widening a window never removes a path, so each answer is a threshold. The
shortcuts here find thresholds without walking every layer; the exact route takes none of them.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from .exact import sources, support
from .intervals import size, span
from .layers import Causal, Window
from .stacks import all_to_all, scattered, sinks, with_windows

Stack = Sequence[Causal]

# A search is cut off after a second or two. A step is about the time of one call of last_reader.
MAX_STEPS = 12_000_000
CYCLE_STEPS = 20  # the fixed cost of one cycle of the march
LAYER_STEPS = 300  # the fixed cost of pushing a set through one layer
MAX_PRICINGS = 5000  # layers priced in the search for the cache's peak: some milliseconds


class Unsettled(Exception):
    """The search for the closing depth reached its limit without an answer."""


def least(holds: Callable[[int], bool], most: int) -> int | None:
    """The least of 1..most where a threshold condition holds."""
    if not holds(most):
        return None
    top = 1
    while top < most and not holds(top):  # from below, where strided sets are small
        top *= 2
    return bisect_left(range(min(top, most)), True, lo=top // 2 + 1, key=holds)


def horizon(stack: Stack) -> int:
    """Without strides or dilations: the last position whose cone still touches the sinks."""
    position = sinks(stack)
    for layer in stack:
        position = layer.last_reader(position)
    return position


def closed(stack: Stack, i: int) -> bool:
    if all_to_all(stack) or not scattered(stack):
        return horizon(stack) >= i
    if not any(layer.period > 1 or layer.stride for layer in stack):
        stack = _fused(stack, 1, i)
    return size(support(stack, i + 1, i)) == i + 1


def closing_window(stack: Stack, i: int) -> int | None:
    """The smallest size that, given to every window layer, leaves nothing blind."""
    if not any(layer.slides for layer in stack):
        return None
    alike = with_windows(stack, w=1)  # leaves fewer distinct layers to resize at each try
    return least(lambda w: closed(with_windows(alike, w=w), i), i + 1)


def top_window(stack: Stack) -> int | None:
    return max((k for k, layer in enumerate(stack) if layer.slides), default=None)


def with_stride(stack: list[Causal], k: int, stride: int) -> list[Causal]:
    return [*stack[:k], *with_windows([stack[k]], stride=stride), *stack[k + 1 :]]


def closing_stride(stack: list[Causal], i: int) -> int | None:
    """For the topmost window: the widest stride whose gaps the layers below bridge everywhere.

    Chunks, sinks and other strides help only in some places, so they are not counted on.
    """
    if (k := top_window(stack)) is None:
        return None
    below = with_windows([layer for layer in stack[:k] if layer.period == 1], sinks=0)
    stride = size(support(_fused(below, 1, i), i + 1, i)[-1:])  # the unbroken run that ends at i
    return stride if size(support(with_stride(stack, k, stride), i + 1, i)) == i + 1 else None


def closing_depth(stack: Stack, i: int) -> int | None:
    """The fewest layers that leave nothing blind, cycling through the stack a layer at a time."""
    if closed(stack, i):
        return least(lambda depth: closed(stack[:depth], i), len(stack))
    if not scattered(stack):
        return _march(stack, i)
    if any(layer.period > 1 for layer in stack):
        if not (cycles := _cycles_to_close(stack, i)):
            return None
        below = list(stack) * (cycles - 1)
        extra = least(lambda extra: closed([*below, *stack[:extra]], i), len(stack))
        return None if extra is None else len(below) + extra

    def closed_after(more: int) -> bool:
        cycles, extra = divmod(more, len(stack))
        return closed([*_fused(stack, cycles, i), *stack, *stack[:extra]], i)

    more = least(closed_after, i * len(stack))  # a cycle that helps at all adds a position
    return None if more is None else len(stack) + more


def _march(stack: Stack, i: int) -> int | None:
    """Move the horizon up to i. Its gains repeat once it is back at one place in every chunk."""
    period = math.lcm(*(layer.period for layer in stack))
    position, cycles = sinks(stack), 0
    visits: dict[int, tuple[int, int]] = {}  # place in the period: the position and cycles then
    for _ in range(MAX_STEPS // (len(stack) + CYCLE_STEPS)):
        if before := visits.get(position % period):
            gain, length = position - before[0], cycles - before[1]
            if not gain:
                return None
            laps = (i - 1 - position) // gain  # skip all the repeats that stop short of i
            position += laps * gain
            cycles += laps * length
            visits = {}
        visits[position % period] = position, cycles
        for depth, layer in enumerate(stack, start=1):
            position = layer.last_reader(position)
            if position >= i:
                return cycles * len(stack) + depth
        cycles += 1
    raise Unsettled


def _fused(stack: Stack, cycles: int, i: int) -> list[Causal]:
    """That many cycles of a stack without chunks, as one window for each dilation.

    Shifts commute, and sinks stay a prefix. Stride keys are left to a real cycle on top.
    """
    taps = Counter[int]()
    for layer in stack:
        taps[layer.dilation] += layer.last_reader(0) // layer.dilation * cycles
    kept = sinks(stack)
    return [Window(1 + min(taps[d], i), kept, dilation=d) for d in sorted(taps, reverse=True)]


def _cycles_to_close(stack: Stack, i: int) -> int | None:
    """Chunks beside strides or dilations leave no shortcut: apply the stack until it stalls."""
    spans, cycles, steps = span(i, i), 0, 0
    while size(spans) <= i:
        before, spans = spans, sources(stack, spans, i + 1)
        cycles += 1
        if np.array_equal(before, spans):
            return None
        steps += len(stack) * (LAYER_STEPS + len(spans))
        if steps > MAX_STEPS:
            raise Unsettled
    return cycles


def _counts(stack: Stack, depth: int | None) -> Counter[Causal]:
    """How many layers there are of each kind, cycling the stack to that depth."""
    cycles, extra = divmod(depth or len(stack), len(stack))
    repeated = Counter({x: cycles * count for x, count in Counter(stack).items()})
    return repeated + Counter(stack[:extra])


def price(stack: Stack, n: int, depth: int | None = None) -> tuple[int, int]:
    """Attention scores over n positions, and keys cached at the last."""
    scores = cached = 0
    for layer, count in _counts(stack, depth).items():
        own_scores, own_cached = layer.price(n)
        scores += count * own_scores
        cached += count * own_cached
    return scores, cached


def cached_peak(stack: Stack, n: int, depth: int | None = None) -> int | None:
    """The most keys cached at once. Only chunks ever shrink, so walk back over their ends.

    If many unrelated chunk sizes make that walk too long, it is unknown: None.
    """
    counts = _counts(stack, depth)
    chunks = [layer for layer in counts if layer.period > 1]
    peak = 0
    for _ in range(2 + MAX_PRICINGS // len(counts)):
        cached = {layer: count * layer.price(n)[1] for layer, count in counts.items()}
        peak = max(peak, sum(cached.values()))
        filled = {layer: counts[layer] * min(n, layer.period) for layer in chunks}
        bound = sum((cached | filled).values())  # no earlier position can have more
        if bound <= peak:
            return peak
        n = max((n - 1) // layer.period * layer.period for layer in chunks)
        if n == 0:
            return peak
    return None
