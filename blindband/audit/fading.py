"""An expected move that was not seen: has it faded below rounding, or was it cut short?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..core.intervals import Bools, Floats, Ints, runs
from ..core.layers import TINY, Layer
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
TRIAL_INPUTS = 64  # on which further attempts are tried out, before they are made on many more


@dataclass(frozen=True)
class Holes:
    """Those of one input, in order. They are arrays, as bfloat16 can leave millions."""

    column: int
    lengths: Ints
    due: Floats
    may_be_noise: Bools


def compare(
    moves: Moves, attempts: int, expected: Expected, rounding: Floats, stack: Sequence[Layer]
) -> Found:
    """What moves, against what should. `rounding` is the least move that each output can show."""
    sizes = moves(0, expected.cols)
    found = Found(expected, sizes, _cut_short(sizes, expected, rounding, stack))
    cut_at_first = found.cut

    # A max or a saturated softmax can miss one change and not another. A mask misses them all.
    is_direct = len(stack) == 1 and not stack[0].recurrent  # no relay or state can make it fade
    retry_faded = is_direct and _can_be_filled(moves, attempts, found)
    for attempt in range(1, attempts):
        doubtful = np.flatnonzero((found.missing if retry_faded else found.cut).any(axis=0))
        if found.extra.any() or not len(doubtful):
            break
        for column, again in zip(doubtful, moves(attempt, expected.cols[doubtful]).T, strict=True):
            sizes[:, column] = np.maximum(sizes[:, column], again)
        found = Found(expected, sizes, _cut_short(sizes, expected, rounding, stack))

    if (cut_at_first & found.seen).sum() > SHARP * cut_at_first.sum():
        return replace(found, cut=found.cut & _at_unread_distances(found))
    return found


def _can_be_filled(moves: Moves, attempts: int, found: Found) -> bool:
    """Whether further attempts may fill every hole. If they leave one open among the inputs with
    the most missing, a warning is certain, and the other inputs' faded pairs can be let be."""
    counts = found.missing.sum(axis=0)
    if np.count_nonzero(counts) <= TRIAL_INPUTS:
        return True
    columns = np.sort(np.argsort(counts)[-TRIAL_INPUTS:])
    still_missing = found.missing[:, columns]
    for attempt in range(1, attempts):
        still_missing &= moves(attempt, found.expected.cols[columns]) == 0
    return not still_missing.any()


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
    missing, place = expected.pairs & (sizes == 0), places(expected.ids)
    relayed = set(stack) if len(stack) > 1 else set()  # in one layer, a bias may fade a sink
    has_a_state = any(layer.recurrent for layer in stack)
    every_input = []
    for column in np.flatnonzero(missing.any(axis=0)).tolist():
        j, readers = expected.cols[column], np.flatnonzero(expected.pairs[:, column])
        strengths = sizes[readers, column] / rounding[readers]
        is_sink = any(layer.keeps(place[j]) for layer in relayed)
        own = int(readers.searchsorted(j))
        every_input.append(_holes(column, strengths, own, is_sink, has_a_state))

    cut = np.zeros(sizes.shape, dtype=bool)
    if every_input:
        due = np.concatenate([np.where(x.may_be_noise, 0, x.due) for x in every_input])
        most_are_cut = np.median(due) > TYPICAL
        for holes in every_input:
            is_cut = holes.due > (1 if most_are_cut else ALONE)
            cut[missing[:, holes.column], holes.column] = is_cut.repeat(holes.lengths)
    return cut


def _holes(column: int, strengths: Floats, own: int, is_sink: bool, has_a_state: bool) -> Holes:
    """`strengths` has one entry for each output that should move; `own` is the input's position
    among those. What was due in a hole follows from the two strengths on the input's side of it."""
    first, last = runs(strengths == 0).T
    padded = np.pad(strengths, (0, 2))  # a neighbour past either end is 0
    is_later = first > own  # else the hole is before the input, as under a two-sided mask
    one_away = np.where(is_later, padded[first - 1], padded[last + 1])
    two_away = np.where(is_later, padded[first - 2], padded[last + 2])
    due = _next_in_decline(two_away, one_away)

    due[(first <= own) & (own <= last)] = np.inf  # the residual path does not fade
    if is_sink and last[-1] == len(strengths) - 1:  # the last hole runs to the end
        first_readers = strengths[: first[-1]][:2]
        if (first_readers > STRONG_SINK).all():
            due[-1] = np.inf  # nor does a sink, though relays alone would fade it gently

    # A scan's rounding moves far outputs at random, so its holes end; a state that was cut off does
    # not come back. But in 16 bits no move is strong enough for a real hole to be cut by itself.
    comes_back = last < len(strengths) - 1
    may_be_noise = comes_back & (has_a_state and strengths.max() > ALONE)
    return Holes(column, last - first + 1, due, may_be_noise)


def _next_in_decline(first: Floats, second: Floats) -> Floats:
    """After 100 and 10 comes 1. A rise is not extended: after 10 and 100 comes 100."""
    return second * (second / np.maximum(np.maximum(first, second), TINY))
