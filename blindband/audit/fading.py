"""An expected move that was not seen: has it faded below rounding, or was it cut short?"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..core.intervals import Bools, Floats, Ints, runs
from ..core.layers import Layer
from .inputs import places
from .pairs import Expected, Found

# moves(attempt, cols): how far each output moves with each of these inputs, and 0 for rounding.
# Each attempt scales floats down by SHRINK once more, which takes a softmax out of saturation.
Moves = Callable[[int, Ints], Floats]
SHRINK = 8

# A hole is a run of outputs that should move with some input, and do not. A strength is a move in
# units of rounding. A hole is cut short if the strength that was due in it is over:
TYPICAL = 2  # in the typical hole
ALONE = 1e4  # in one hole by itself
STRONG_SINK = 1e3  # a sink that moves its first readers this much moves the later ones too

SHARP = 0.1  # if more than this share of the cut pairs is filled, a sharp softmax made them
FEWEST_AT_A_DISTANCE = 4  # pairs; fewer than this may all be missed by chance


def compare(
    moves: Moves, attempts: int, expected: Expected, rounding: Floats, stack: Sequence[Layer]
) -> Found:
    """What moves, against what should. `rounding` is the least move that each output can show."""
    sizes = moves(0, expected.cols)
    first = found = Found(expected, sizes, _cut_short(sizes, expected, rounding, stack))

    # A max or a saturated softmax can miss one change and not another. A mask misses them all.
    is_direct = len(stack) == 1 and not stack[0].recurrent  # no relay or state can make it fade
    for attempt in range(1, attempts):
        doubtful = (found.missing if is_direct else found.cut).any(axis=0)
        if found.extra.any() or not doubtful.any():
            break
        sizes = found.sizes.copy()
        sizes[:, doubtful] = np.maximum(sizes[:, doubtful], moves(attempt, expected.cols[doubtful]))
        found = Found(expected, sizes, _cut_short(sizes, expected, rounding, stack))

    if (first.cut & found.seen).sum() > SHARP * first.cut.sum():
        return replace(found, cut=found.cut & _at_unread_distances(found))
    return found


def _at_unread_distances(found: Found) -> Bools:
    """The pairs at a distance over which no output at all was seen to read."""
    distance = found.expected.rows[:, None] - found.expected.cols
    distances, counts = np.unique(distance[found.expected.pairs], return_counts=True)
    common = np.isin(distance, distances[counts >= FEWEST_AT_A_DISTANCE])
    return common & ~np.isin(distance, distance[found.seen])


def _cut_short(
    sizes: Floats, expected: Expected, rounding: Floats, stack: Sequence[Layer]
) -> Bools:
    """The missing pairs where strong moves stop short, rather than fade away."""
    holes = list(_holes(sizes, expected, rounding, stack))
    most_are_cut = bool(holes) and np.median([due for _, _, due in holes]) > TYPICAL
    cut = np.zeros(sizes.shape, dtype=bool)
    for rows, column, due in holes:
        cut[rows, column] = due > (1 if most_are_cut else ALONE)
    return cut


def _holes(
    sizes: Floats, expected: Expected, rounding: Floats, stack: Sequence[Layer]
) -> Iterator[tuple[Ints, int, float]]:
    """Each hole's rows and column, and the strength that was due, to judge by its neighbours."""
    missing, place = expected.pairs & (sizes == 0), places(expected.ids)
    for column in np.flatnonzero(missing.any(axis=0)).tolist():
        j, readers = expected.cols[column], np.flatnonzero(expected.pairs[:, column])
        strengths = sizes[readers, column] / rounding[readers]
        is_sink = len(stack) > 1 and any(layer.keeps(place[j]) for layer in set(stack))
        for lo, hi in runs(missing[readers, column]):
            rows, before, after = readers[lo : hi + 1], strengths[:lo], strengths[hi + 1 :]
            if j in rows:  # the residual path does not fade
                due = np.inf
            elif is_sink and not len(after) and before[:2].min() > STRONG_SINK:
                due = np.inf  # nor does a sink, though relays alone would fade it gently
            else:
                from_the_input = before if j < rows[0] else after[::-1]
                due = _next_in_decline(from_the_input)
            yield rows, column, due


def _next_in_decline(strengths: Floats) -> float:
    """After 100 and 10 comes 1. A rise is not extended: after 10 and 100 comes 100."""
    last, last_two = strengths[-1], strengths[-2:]
    return float(last * last / last_two.max())
