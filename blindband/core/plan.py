"""The least depth or window that leaves output i blind to nothing, and what a stack costs.

Adding a layer or widening a window never removes a path, so each answer is a threshold. The
shortcuts here find thresholds without walking every layer; the exact route takes none of them.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from .exact import sources, support
from .intervals import size, span
from .layers import Causal, Chunk, Layer, Window, all_to_all, scattered

Stack = Sequence[Causal]
MAX_STEPS = 12_000_000  # a second or two of search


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


def sinks(stack: Sequence[Layer]) -> int:
    return max((layer.sinks for layer in stack if isinstance(layer, Window)), default=0)


def horizon(stack: Stack) -> int:
    """Without strides or dilations: the last position whose cone still touches the sinks."""
    position = sinks(stack)
    for layer in stack:
        position = layer.last_reader(position)
    return position


def closed(stack: Stack, i: int) -> bool:
    if all_to_all(stack) or not scattered(stack):
        return horizon(stack) >= i
    if not any(isinstance(x, Chunk) or (isinstance(x, Window) and x.stride) for x in stack):
        stack = _fused(stack, 1, i)
    return size(support(stack, i + 1, i)) == i + 1


def resized(stack: Stack, w: int) -> list[Causal]:
    new = {x: replace(x, w=w) if isinstance(x, Window) else x for x in set(stack)}
    return [new[layer] for layer in stack]


def closing_window(stack: Stack, i: int) -> int | None:
    """The smallest size that, given to every window layer, leaves nothing blind."""
    if not any(isinstance(layer, Window) for layer in stack):
        return None
    alike = resized(stack, 1)  # leaves fewer distinct layers to resize at each try
    return least(lambda w: closed(resized(alike, w), i), i + 1)


def closing_depth(stack: Stack, i: int) -> int | None:
    """The fewest layers that leave nothing blind, cycling through the stack a layer at a time."""
    if closed(stack, i):
        return least(lambda depth: closed(stack[:depth], i), len(stack))
    if not scattered(stack):
        return _march(stack, i)
    if any(isinstance(layer, Chunk) for layer in stack):
        if not (cycles := _cycles_to_close(stack, i)):
            return None
        below = list(stack) * (cycles - 1)
        extra = least(lambda extra: closed([*below, *stack[:extra]], i), len(stack))
        return extra and len(below) + extra

    def closed_after(more: int) -> bool:
        cycles, extra = divmod(more, len(stack))
        return closed([*_fused(stack, cycles, i), *stack, *stack[:extra]], i)

    more = least(closed_after, i * len(stack))  # a cycle that helps at all adds a position
    return more and len(stack) + more


def _march(stack: Stack, i: int) -> int | None:
    """Move the horizon up to i. Its gains repeat once it is back at one place in every chunk."""
    steps, shift = list[tuple[int, int]](), 0  # a cycle: shift, jump to a chunk's end, and again
    for layer in stack:
        if isinstance(layer, Chunk):
            steps, shift = [*steps, (shift + layer.c, layer.c)], 0
        else:
            shift += layer.last_reader(0)
    period = math.lcm(*(c for _, c in steps))
    position, cycles, seen = sinks(stack), 0, dict[int, tuple[int, int]]()
    for _ in range(MAX_STEPS // (len(steps) + 20)):
        if before := seen.get(position % period):
            gain, length = position - before[0], cycles - before[1]
            if not gain:
                return None
            laps = (i - 1 - position) // gain
            position, cycles, seen = position + laps * gain, cycles + laps * length, {}
        seen[position % period] = position, cycles
        after = position
        for ahead, c in steps:
            after = (after + ahead) // c * c - 1
        if after + shift >= i:
            marks = accumulate(stack, lambda j, layer: layer.last_reader(j), initial=position)
            return cycles * len(stack) + bisect_left(list(marks), i)
        position, cycles = after + shift, cycles + 1
    raise Unsettled


def _fused(stack: Stack, cycles: int, i: int) -> list[Causal]:
    """That many cycles of a stack without chunks, as one window for each dilation.

    Shifts commute, and sinks stay a prefix. Stride keys are left to a real cycle on top.
    """
    taps = Counter[int]()
    for layer in stack:
        dilation = layer.dilation if isinstance(layer, Window) else 1
        taps[dilation] += layer.last_reader(0) // dilation * cycles
    kept = sinks(stack)
    return [Window(1 + min(taps[d], i), kept, dilation=d) for d in sorted(taps, reverse=True)]


def _cycles_to_close(stack: Stack, i: int) -> int | None:
    """Chunks beside strides or dilations leave no shortcut: apply the stack until it stalls."""
    spans, cycles, steps = span(i, i), 0, 0
    while size(spans) <= i:
        before, spans, cycles = spans, sources(stack, spans, i + 1), cycles + 1
        if np.array_equal(before, spans):
            return None
        steps += len(stack) * (300 + len(spans))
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
    bills = [(count, *x.price(n)) for x, count in _counts(stack, depth).items()]
    return sum(t * scores for t, scores, _ in bills), sum(t * keys for t, _, keys in bills)


def cached_peak(stack: Stack, n: int, depth: int | None = None) -> int:
    """The most keys cached at once. Only chunks ever shrink, so walk back over their ends.

    If many unrelated chunk sizes make that walk too long, the result is an upper bound.
    """
    counts, best = _counts(stack, depth), 0
    chunks = {x: count for x, count in counts.items() if isinstance(x, Chunk)}
    for _ in range(2 + 5000 // len(counts)):
        cached = {x: count * x.price(n)[1] for x, count in counts.items()}
        filled = cached | {x: count * min(n, x.c) for x, count in chunks.items()}
        best, bound = max(best, sum(cached.values())), sum(filled.values())
        if bound <= best or not (n := max((n - 1) // x.c * x.c for x in chunks)):
            return best
    return bound
