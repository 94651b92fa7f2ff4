"""Hold what probing sees against the exact route, and name the difference."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from ..core.exact import support
from ..core.intervals import Bools, Floats, Ints, holds, runs
from ..core.layers import (
    MAX_CONTEXT,
    MAX_SCATTERED,
    Chunk,
    Conv,
    Layer,
    Mask,
    Window,
    all_to_all,
    checked,
    scattered,
)
from ..core.plan import least, sinks
from ..read.text import intervals, show
from .blackbox import BlackBox, Function

# A gap is a fault if the move due next to it is this many times rounding: in most gaps, or in one.
USUALLY, EVER = 16, 1e4
FADED = (
    "{} did not move, where the moves beside them had faded to near rounding or atol."
    " The far edge is unchecked: use fewer layers, or more precision"
)
NOTHING_BLIND = (
    "no output is blind to the inputs tried, so a window that is too wide would pass:"
    " add an early position, past the sinks"
)


def assert_reach(
    f: Function,
    x: ArrayLike,
    stack: Iterable[Layer],
    atol: float = 0.0,
    inputs: Iterable[int] | None = None,
) -> None:
    """Raise an AssertionError that names the fault, unless f reads exactly what the stack does."""
    __tracebackhide__ = True
    box = BlackBox(f, x, atol, inputs)
    layers, n, _ = checked(stack, box.n, -1)
    hidden, cols = _hidden(layers, n), box.inputs
    moves, floor = box.moves(cols), box.rounding()
    expected = np.array([holds(support(layers, n, i), cols) for i in range(n)])
    cut = _cut_short(moves, atol, floor, expected, cols, layers)
    for shrink in (8, 64, 512):  # a max or a saturated softmax can miss one change and not another
        again, before = cut.any(axis=0), moves > atol
        if not again.any() or before[~expected].any():
            break
        moves[:, again] = np.maximum(moves[:, again], box.moves(cols[again], shrink))
        cut = _cut_short(moves, atol, floor, expected, cols, layers)
        if np.array_equal(moves > atol, before):
            break
    seen = moves > atol
    extra, faded = seen & ~expected, expected & ~seen & ~cut

    if extra.any() or cut.any():
        lines = _faults(moves, seen, expected, cut, cols)
        if 0 < (largest := moves[extra].max(initial=0)) < min(100 * floor.max(), moves.max() / 1e3):
            lines.append(f"moves this small look like rounding: try atol={10 * largest:.0e}")
        elif not faded.any():
            lines += _behaviour(seen, expected, cols, layers)
        raise AssertionError("\n  ".join([f"f does not have the reach of {show(layers)}", *lines]))
    if hidden:
        by = "a full or SSM layer hides" if all_to_all(layers) else "the rest of the stack hides"
        warnings.warn(f"{by} {hidden}: check layer by layer", stacklevel=2)
    elif _sized(layers) and len(cols) < n and expected[_past(n, cols)].all():
        warnings.warn(NOTHING_BLIND, stacklevel=2)
    if faded.any():
        warnings.warn(FADED.format(_count(faded)), stacklevel=2)


def _past(n: int, cols: Ints) -> Bools:
    return np.arange(n)[:, None] >= cols


def _faults(moves: Floats, seen: Bools, expected: Bools, cut: Bools, cols: Ints) -> list[str]:
    """A line for each kind of fault, then one whole row."""
    past, extra, lines = _past(len(seen), cols), seen & ~expected, list[str]()
    kinds = {"missing future": cut & ~past, "missing past": cut & past}
    kinds |= {"extra past": extra & past, "future leak": extra & ~past}
    for kind, pairs in kinds.items():
        if pairs.any():
            i, c = np.argwhere(pairs)[0 if "future" in kind else -1]
            pair = f"output {i} {'moves' if seen[i, c] else 'does not move'} with input {cols[c]}"
            size = f"; the largest move is {moves[pairs].max():.1e}" if seen[i, c] else ""
            lines.insert(0, f"{kind}: {_count(pairs)}, e.g. {pair}{size}")
    if len(cols) == len(seen):
        actual, meant = intervals(runs(seen[i])), intervals(runs(expected[i]))
        lines.append(f"row {i} is {actual}, expected {meant}")
    return lines


def _count(pairs: Bools) -> str:
    return f"{pairs.sum():,} pair" + "s" * int(pairs.sum() > 1)


def _sized(stack: Sequence[Layer]) -> list[Window | Chunk | Conv]:
    return [x for x in dict.fromkeys(stack) if isinstance(x, Window | Chunk | Conv)]


def _hidden(stack: Sequence[Layer], n: int) -> str:
    """The layers whose size no length of x can show. Refuses an x that is merely too short."""

    def shows(layer: Window | Chunk | Conv, more: int) -> bool:
        endless = type(layer)(MAX_CONTEXT, *astuple(layer)[1:])
        wider, m = [endless if x == layer else x for x in stack], n + more
        return not np.array_equal(support(stack, m, m - 1), support(wider, m, m - 1))

    unseen = [layer for layer in _sized(stack) if not shows(layer, 0)]
    if unseen and not all_to_all(stack) and not any(isinstance(x, Mask) for x in stack):
        # Past every cone, sink and stride, a longer x shows nothing new.
        far = sum(x.last_reader(0) + 1 for x in stack if not isinstance(x, Mask))
        far += sum(x.sinks + x.dilation + (x.stride or 0) for x in unseen if isinstance(x, Window))
        far = min(2 * (far + sinks(stack)), MAX_SCATTERED if scattered(stack) else MAX_CONTEXT)
        needed = [least(partial(shows, layer), far) for layer in unseen]
        if more := max(count or 0 for count in needed):
            raise ValueError(
                f"x is too short: in {n} positions, {show(stack)} cannot be told from a wider"
                f" stack. Use {n + more} or more"
            )
    return show(unseen)


def _cut_short(
    moves: Floats, atol: float, floor: Floats, expected: Bools, cols: Ints, stack: Sequence[Layer]
) -> Bools:
    """The missing pairs where strong moves stop short, rather than fade away."""
    missing, windows = expected & (moves <= atol), {x for x in stack if isinstance(x, Window)}
    found: list[tuple[Ints, int, float]] = []  # a gap's rows, its column, and the move due there
    for c in np.flatnonzero(missing.any(axis=0)):
        j, rows = cols[c], np.flatnonzero(expected[:, c])
        strength = moves[rows, c] / floor[rows]
        kept = any(j < x.sinks or (x.stride and j % x.stride == 0) for x in windows)
        for lo, hi in runs(missing[rows, c]):
            # Walk from input j towards the gap, and extend the last step of the decline.
            near = strength[:lo][-2:] if rows[lo] > j else strength[hi + 1 :][:2][::-1]
            if rows[lo] <= j <= rows[hi]:  # the residual path does not fade
                due = np.inf
            elif kept and hi == len(rows) - 1 and strength[:lo][:2].min() > 1e3:
                due = np.inf  # nor does a sink, which every position reads directly
            else:
                due = near[-1] ** 2 / near.max()
            found.append((rows[lo : hi + 1], int(c), due))
    usual = found and np.median([due for _, _, due in found]) > USUALLY
    cut = np.zeros_like(missing)
    for rows, column, due in found:
        cut[rows, column] = due > (1 if usual else EVER)
    return cut


def _as_window(pattern: Bools, cols: Ints, likely: int) -> Window | None:
    """The window with sinks that gives this pattern, if one does. `likely` sinks break a tie."""
    n = len(pattern)
    endless, lengths = pattern[-1], pattern.sum(axis=0)
    if endless.all() or not (w := int(lengths[~endless].max())):
        return None
    fewest = cols[endless & (lengths > w)].max(initial=-1) + 1
    guess = Window(w, int(max(fewest, min(likely, cols[~endless].min()))))
    return guess if np.array_equal(guess.allows(np.arange(n)[:, None], cols), pattern) else None


def _behaviour(seen: Bools, expected: Bools, cols: Ints, stack: Sequence[Layer]) -> list[str]:
    """What f behaves as, where that has a name."""
    first, depth = stack[0], len(stack)
    actual, meant = (_as_window(pattern, cols, sinks(stack)) for pattern in (seen, expected))
    if np.array_equal(seen, _past(len(seen), cols)):
        return [f"behaves as full over these {len(seen)} positions, expected {show(stack)}"]
    if not actual:
        return []
    if set(stack) == {first} and isinstance(first, Window) and (actual.w - 1) % depth == 0:
        each = replace(actual, w=(actual.w - 1) // depth + 1)
        per_layer = f", in each of {depth} layers" * (depth > 1)
        return [f"behaves as {show([each])}, expected {show([first])}{per_layer}"]
    return [
        f"behaves as {show([actual])}, expected {show([meant] if meant else stack)}, end to end"
    ]
