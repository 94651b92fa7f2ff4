"""Hold what probing sees against the exact route."""

import warnings
from collections.abc import Iterable, Sequence

import numpy as np

from ..core.arrays import Array
from ..core.exact import support
from ..core.intervals import Bools, Floats, Ints, holds, runs
from ..core.layers import Full, Layer, Window, all_to_all, checked
from ..read.text import show
from . import faults
from .blackbox import BlackBox, Function

# A gap is a fault if the move due next to it is this many times rounding: in most gaps, or in one.
USUALLY, EVER = 16, 1e4
FADED = (
    "{} did not move, where the moves beside them had faded to near rounding or atol."
    " The far edge is unchecked: use fewer layers, or more precision"
)


def assert_reach(
    f: Function,
    x: Array,
    stack: Iterable[Layer],
    atol: float = 0.0,
    inputs: Iterable[int] | None = None,
    *,
    segments: Array = None,
) -> None:
    """Raise an AssertionError that names the fault, unless f reads exactly what the stack does."""
    __tracebackhide__ = True
    box = BlackBox(f, x, atol, inputs, segments)
    layers, n, _ = checked(stack, box.n, -1)
    what = "x" if segments is None else "the longest segment"
    hidden = faults.hidden(layers, int(faults.places(box.segments).max()) + 1, what)
    expected = _expected(box, layers)
    lines, faded = _compared(box, expected, layers)
    if lines:
        raise AssertionError("\n  ".join([f"f does not have the reach of {show(layers)}", *lines]))
    if hidden:
        by = "a full or SSM layer hides" if all_to_all(layers) else "the rest of the stack hides"
        warnings.warn(f"{by} {hidden}: check layer by layer", stacklevel=2)
    elif faults.sized(layers) and len(box.inputs) < n and _sees_all(box, expected):
        warnings.warn(faults.NOTHING_BLIND, stacklevel=2)
    if faded.any():
        warnings.warn(FADED.format(faults.count(faded)), stacklevel=2)


def _expected(box: BlackBox, stack: Sequence[Layer]) -> Bools:
    """[i, c]: inputs[c] can reach output i, with each segment as a sequence of its own."""
    ids, local = box.segments, faults.places(box.segments)
    expected = np.zeros((box.n, len(box.inputs)), dtype=bool)
    for segment in np.unique(ids[ids >= 0]):
        rows, own = np.flatnonzero(ids == segment), ids[box.inputs] == segment
        for place, i in enumerate(rows):
            expected[i] = own & holds(support(stack, len(rows), place), local[box.inputs])
    return expected


def _sees_all(box: BlackBox, expected: Bools) -> bool:
    return bool(expected[_expected(box, [Full()])].all())


def _compared(box: BlackBox, expected: Bools, stack: Sequence[Layer]) -> tuple[list[str], Bools]:
    """Lines that name what is wrong, if anything is, and the pairs that faded away."""
    cols, atol = box.inputs, box.atol
    moves, floor = box.moves(cols), box.rounding()
    cut = _cut_short(box, moves, floor, expected, stack)
    for shrink in (8, 64, 512):  # a max or a saturated softmax can miss one change and not another
        again, before = cut.any(axis=0), moves > atol
        if not again.any() or before[~expected].any():
            break
        moves[:, again] = np.maximum(moves[:, again], box.moves(cols[again], shrink))
        cut = _cut_short(box, moves, floor, expected, stack)
        if np.array_equal(moves > atol, before):
            break
    seen = moves > atol
    extra, faded = seen & ~expected, expected & ~seen & ~cut
    if not extra.any() and not cut.any():
        return [], faded
    lines = faults.named(moves, seen, expected, cut, cols, box.segments)
    if 0 < (largest := moves[extra].max(initial=0)) < min(100 * floor.max(), moves.max() / 1e3):
        lines.append(f"moves this small look like rounding: try atol={10 * largest:.0e}")
    elif not faded.any():
        lines += faults.behaviour(seen, expected, cols, box.segments, stack)
    return lines, faded


def _cut_short(
    box: BlackBox, moves: Floats, floor: Floats, expected: Bools, stack: Sequence[Layer]
) -> Bools:
    """The missing pairs where strong moves stop short, rather than fade away."""
    missing, windows = expected & (moves <= box.atol), {x for x in stack if isinstance(x, Window)}
    local = faults.places(box.segments)
    found: list[tuple[Ints, int, float]] = []  # a gap's rows, its column, and the move due there
    for c in np.flatnonzero(missing.any(axis=0)):
        j, rows = box.inputs[c], np.flatnonzero(expected[:, c])
        strength = moves[rows, c] / floor[rows]
        kept = any(local[j] < x.sinks or (x.stride and local[j] % x.stride == 0) for x in windows)
        for lo, hi in runs(missing[rows, c]):
            # Walk from input j towards the gap, and extend the last step of the decline.
            near = strength[:lo][-2:] if rows[lo] > j else strength[hi + 1 :][:2][::-1]
            if rows[lo] <= j <= rows[hi]:  # the residual path does not fade
                due = np.inf
            elif kept and hi == len(rows) - 1 and strength[:lo][:2].min(initial=np.inf) > 1e3:
                due = np.inf  # nor does a sink, which every position reads directly
            else:
                due = near[-1] ** 2 / near.max()
            found.append((rows[lo : hi + 1], int(c), due))
    usual = found and np.median([due for _, _, due in found]) > USUALLY
    cut = np.zeros_like(missing)
    for rows, column, due in found:
        cut[rows, column] = due > (1 if usual else EVER)
    return cut
