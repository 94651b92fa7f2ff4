"""The verdict on a difference that is past the limit, in a model's cache or in `generate`.

Up to the ceiling, it is rounding if it goes when the run is repeated with other roundings. Past the
ceiling it is a fault, except with routed experts. One rounding can send a token to another expert,
so there it is rounding if it goes when the tokens are drawn again.

The logits of a 16-bit `generate` gather every layer's rounding, so their ceiling is measured.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from ..differences import Difference, largest_share, past
from ..messages import CallFailed, paragraph
from ..rounding import coarse_type
from .forcing import sway_of_logits
from .harness import Harness

# If half of 275 outputs are wrong by chance, one of them is wrong every time in 3% of models.
REDRAWS = 12
STILL_OFF = 1 / 3  # of the limit. A small fault dips under it in some runs, but not as low as this.

# rerun(new_tokens, share, found) repeats the runs that gave `found`, on new tokens or else on the
# same inputs, nudged. It gives the differences that are past that share.
Rerun = Callable[[bool, float, list[Difference]], list[Difference]]


class Judge:
    def __init__(self, harness: Harness, atol: float | None) -> None:
        self.harness = harness
        self.precision = harness.precision
        self.atol = atol
        self.let_pass: dict[str, float] = {}  # the largest share in each place

    def faults(
        self,
        found: list[Difference],
        limit: float,
        rerun: Rerun,
        place: str,
        in_generate: bool = False,
    ) -> list[Difference]:
        """Those that fail. If none does, `caveats` tells of them."""
        if not found:
            return []
        largest, is_16_bit = largest_share(found), self.precision.is_16_bit
        gathers_rounding = in_generate and is_16_bit
        large = self._past_the_ceiling(found, gathers_rounding)
        may_be_another_expert = self.harness.has_experts and math.isfinite(largest)
        if large and not may_be_another_expert:
            return large

        new_tokens = bool(large)  # a change of expert goes with other tokens, and a fault stays
        again = partial(rerun, new_tokens)
        if gathers_rounding:  # so only large ones can fail
            faults = _wrong_every_time(large, partial(again, limit))
        elif large and not is_16_bit:  # a change of expert is then rare, even in a whole run
            faults = _wrong_every_time(found, partial(again, limit), by_position=False)
        else:
            faults = _wrong_every_time(found, partial(again, STILL_OFF * limit))
        if not faults:
            self.let_pass[place] = max(self.let_pass.get(place, 0), largest)
        return faults

    def _past_the_ceiling(
        self, found: list[Difference], gathers_rounding: bool
    ) -> list[Difference]:
        if self.atol is not None:
            return found
        large = past(found, self.precision.ceiling)
        if large and gathers_rounding and not self.harness.has_experts:
            return past(large, self._sway)
        return large

    @cached_property
    def _sway(self) -> float:
        return sway_of_logits(self.harness)

    def caveats(self) -> list[str]:
        lines = [f"some differences were taken for rounding, on {self.harness.n:,} tokens"]
        for place, share in self.let_pass.items():
            lines.append(f"{place}: up to {100 * share:.3g}%")
            if share > self.precision.ceiling:
                lines[-1] += self._why_past_the_ceiling()
        let_pass = [paragraph(lines)] if self.let_pass else []
        return let_pass + coarse_type("the model", self.precision, self.atol)

    def _why_past_the_ceiling(self) -> str:
        if self.harness.has_experts:
            return ", but not on other tokens. A token may have gone to another expert"
        return f", and half a rounding of the embeddings moves the logits {100 * self._sway:.3g}%"


def _wrong_every_time(
    found: list[Difference],
    again: Callable[[list[Difference]], list[Difference]],
    by_position: bool = True,
) -> list[Difference]:
    """The outputs that are wrong in every rerun; or else the runs that are, at any position."""
    for _ in range(REDRAWS):
        if not found:
            break
        try:
            wrong = {(x.way, x.part): x.positions for x in again(found)}
        except CallFailed:  # a run that did not finish excuses nothing
            continue
        found = [x for x in found if (x.way, x.part) in wrong]
        if by_position:
            kept = (x.only(np.isin(x.positions, wrong[x.way, x.part])) for x in found)
            found = [x for x in kept if x]
    return found
