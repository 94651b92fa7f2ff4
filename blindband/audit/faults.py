"""Which pairs should be seen, and words for the difference from those that were."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial

import numpy as np

from ..core.arrays import Array, host
from ..core.exact import support
from ..core.intervals import Bools, Floats, Ints, runs
from ..core.layers import (
    MAX_CONTEXT,
    MAX_SCATTERED,
    Chunk,
    Conv,
    Layer,
    Mask,
    Window,
    all_to_all,
    scattered,
)
from ..core.plan import least, sinks
from ..read.text import intervals, show

MOVES = "output {} moves with input {}", "output {} does not move with input {}", "move", "row"
READS = "query {} reads key {}", "query {} does not read key {}", "weight", "query"
NOTHING_BLIND = (
    "no output is blind to the inputs tried, so a window that is too wide would pass:"
    " add an early position, past the sinks"
)


def segment_ids(segments: Array, *shape: int) -> Ints:
    """One id a position, in that shape. Ids for the last axis alone serve every batch row."""
    ids = np.zeros(shape, dtype=np.int64) if segments is None else host(segments)
    if ids.shape not in (shape, shape[-1:], (1, shape[-1])[-len(shape) :]):
        raise ValueError(f"segments has shape {ids.shape}, but needs one id a position: {shape}")
    if ids.dtype.kind not in "iu" or ids.min() < -1 or ids.max() < 0:
        raise ValueError(
            "segments holds whole numbers from 0 up, or -1 for padding, and not all -1"
        )
    return np.broadcast_to(ids.astype(np.int64), shape)


def places(ids: Ints) -> Ints:
    """Each position's place in its own segment; 0 for padding."""
    order = np.argsort(ids, kind="stable")
    local = np.empty_like(ids)
    local[order] = np.arange(len(ids)) - ids[order].searchsorted(ids[order])
    return np.where(ids < 0, 0, local)


def count(pairs: Bools) -> str:
    return f"{pairs.sum():,} pair" + "s" * int(pairs.sum() > 1)


def named(
    sizes: Floats,
    seen: Bools,
    expected: Bools,
    cut: Bools,
    cols: Ints,
    ids: Ints,
    words: tuple[str, ...] = MOVES,
) -> list[str]:
    """A line for each kind of fault, then one whole row. The rows are the last positions."""
    does, does_not, size, row = words
    rows, extra, lines = np.arange(len(ids))[-len(seen) :], seen & ~expected, list[str]()
    past, own = rows[:, None] >= cols, ids[rows, None] == ids[cols]
    kinds = {"missing future": cut & ~past, "missing past": cut & past}
    kinds |= {"extra past": extra & own & past, "future leak": extra & own & ~past}
    kinds |= {"leak between segments": extra & ~own & (ids[cols] >= 0)}
    kinds |= {"leak from padding or a discarded token": extra & (ids[cols] < 0)}
    for kind, pairs in kinds.items():
        if pairs.any():
            i, c = np.argwhere(pairs)[-1 if "past" in kind and words is MOVES else 0]
            pair = (does if seen[i, c] else does_not).format(i, cols[c])
            largest = f"; the largest {size} is {sizes[pairs].max():.1e}" if seen[i, c] else ""
            lines.insert(0, f"{kind}: {count(pairs)}, e.g. {pair}{largest}")
    if len(cols) == len(ids):
        actual, meant = intervals(runs(seen[i])), intervals(runs(expected[i]))
        lines.append(f"{row} {i} {'is' if words is MOVES else 'reads'} {actual}, expected {meant}")
    return lines


def sized(stack: Sequence[Layer]) -> list[Window | Chunk | Conv]:
    return [x for x in dict.fromkeys(stack) if isinstance(x, Window | Chunk | Conv)]


def hidden(stack: Sequence[Layer], n: int, what: str) -> str:
    """The layers whose size no length can show. Refuses a length that is merely too short."""

    def shows(layer: Window | Chunk | Conv, more: int) -> bool:
        endless = type(layer)(MAX_CONTEXT, *astuple(layer)[1:])
        wider, m = [endless if x == layer else x for x in stack], n + more
        return not np.array_equal(support(stack, m, m - 1), support(wider, m, m - 1))

    unseen = [layer for layer in sized(stack) if not shows(layer, 0)]
    if unseen and not all_to_all(stack) and not any(isinstance(x, Mask) for x in stack):
        # Past every cone, sink and stride, a longer x shows nothing new.
        far = sum(x.last_reader(0) + 1 for x in stack if not isinstance(x, Mask))
        far += sum(x.sinks + x.dilation + (x.stride or 0) for x in unseen if isinstance(x, Window))
        far = min(2 * (far + sinks(stack)), MAX_SCATTERED if scattered(stack) else MAX_CONTEXT)
        needed = [least(partial(shows, layer), far) for layer in unseen]
        if more := max(extra or 0 for extra in needed):
            raise ValueError(
                f"{what} is too short: in {n} positions, {show(stack)} cannot be told from a wider"
                f" stack. Use {n + more} or more"
            )
    return show(unseen)


def _as_window(pattern: Bools, rows: Ints, cols: Ints, likely: int) -> Window | None:
    """The window with sinks that gives this pattern, if one does. `likely` sinks break a tie."""
    back, endless = rows[:, None] - cols, pattern[-1] | (cols > rows[-1])
    if endless.all():
        return None
    first = cols[~endless].min()  # no sink lies here or later
    w = int(back.max(where=pattern & (cols >= first), initial=0)) + 1
    fewest = cols[(pattern & (back >= w)).any(axis=0)].max(initial=-1) + 1
    guess = Window(w, int(max(fewest, min(likely, first))))
    return guess if np.array_equal(guess.allows(rows[:, None], cols), pattern) else None


def behaviour(
    seen: Bools, expected: Bools, cols: Ints, ids: Ints, stack: Sequence[Layer]
) -> list[str]:
    """What the longest segment behaves as, where that is wrong and has a name."""
    local, first, depth = places(ids), stack[0], len(stack)
    own = ids == ids[np.where(ids < 0, -1, local).argmax()]
    block = np.ix_(own[-len(seen) :], own[cols])
    rows, cols = local[-len(seen) :][own[-len(seen) :]], local[cols][own[cols]]
    if np.array_equal(seen := seen[block], expected := expected[block]):
        return []
    actual, meant = (_as_window(x, rows, cols, sinks(stack)) for x in (seen, expected))
    if np.array_equal(seen, rows[:, None] >= cols):
        return [f"behaves as full over these {own.sum()} positions, expected {show(stack)}"]
    if not actual:
        return []
    if set(stack) == {first} and isinstance(first, Window) and (actual.w - 1) % depth == 0:
        each = replace(actual, w=(actual.w - 1) // depth + 1)
        per_layer = f", in each of {depth} layers" * (depth > 1)
        return [f"behaves as {show([each])}, expected {show([first])}{per_layer}"]
    whole = ", end to end" * (depth > 1)
    return [f"behaves as {show([actual])}, expected {show([meant] if meant else stack)}{whole}"]
