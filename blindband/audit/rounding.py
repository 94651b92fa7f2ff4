"""Telling a cache's fault from rounding, where a difference is past the limit of its float type.

Rounding moves with the values, while a fault of a mask or a cache stays at its position.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..core.intervals import Floats
from .differences import Difference, largest_share, row_by_row
from .inputs import Values
from .precision import CEILING, Precision

# Times the difference that is allowed. Right 16-bit models have reached 1.7, and a float32 scan by
# sums of logarithms reaches 6 in 4,096 tokens.
NEAR_A_16_BIT_LIMIT, NEAR_A_FINER_LIMIT = 3, 15
# If half of 275 outputs are wrong by chance, one of them is wrong every time in 3% of models.
REDRAWS = 12
SWAYS = 8  # runs on an x that is changed by rounding

# With the tokens of that draw, the differences under the ways that these came from
Redraw = Callable[[int, list[Difference]], list[Difference]]


def wrong_every_time(
    found: list[Difference], redraw: Redraw, by_position: bool
) -> list[Difference]:
    """The runs that are wrong with every new draw of the tokens; or, `by_position`, only the
    outputs that are."""
    for draw in range(1, REDRAWS + 1):
        if not found:
            break
        again = {(x.way, x.part): x.positions for x in redraw(draw, found)}
        found = [x for x in found if (x.way, x.part) in again]
        if by_position:
            kept = (x.only(np.isin(x.positions, again[x.way, x.part])) for x in found)
            found = [x for x in kept if x]
    return found


def sway_of(f: Callable[[Values], Floats], x: Values, precision: Precision) -> Floats:
    """How far each output, or any before it, moves when x is changed by a few roundings; as a share
    of its size. It is far where rounding builds up, as in a long sum of logarithms."""
    rng, right = np.random.default_rng(0), f(x)
    sway = np.zeros(len(right))
    for _ in range(SWAYS):
        changed = x * (1 + precision.eps * rng.standard_normal(x.shape))
        outputs = f(changed.astype(x.dtype))
        if outputs.shape == right.shape:
            sway = np.fmax(sway, row_by_row(outputs, right).shares)
    return np.maximum.accumulate(sway)


def past_the_sway(found: list[Difference], sway: Floats) -> list[Difference]:
    """The outputs that are off by more than it explains. Each of the two runs may sway."""
    explained = np.minimum(2 * sway, CEILING)
    kept = (x.only(~(x.shares <= explained.take(x.positions, mode="clip"))) for x in found)
    return [x for x in kept if x]


def near_the_limit(
    found: Sequence[Difference], precision: Precision, atol: float | None
) -> list[str]:
    """A line if right code can be this far off, though it seldom is."""
    share = largest_share(found)
    near, advice = NEAR_A_FINER_LIMIT, "to allow it, pass atol="
    if precision.is_16_bit:
        near, advice = NEAR_A_16_BIT_LIMIT, "try it in float32"
    if atol is not None or not share < near * precision.recut:
        return []
    return [
        f"no output is off by more than {100 * share:.3g}%, which in {precision.name} may be"
        f" rounding: {advice}"
    ]


def coarse_type(who: str, precision: Precision, atol: float | None) -> list[str]:
    """A line if the limit could hide a fault, such as a key that is evicted early."""
    if not precision.is_16_bit or atol is not None:
        return []
    return [
        f"{who} computes in {precision.name}, so a cache that is under {100 * precision.recut:g}%"
        " off could pass: try it in float32 too"
    ]
