"""Differences that belong to the tokens, and go when those are drawn again.

One rounding can send a token to another expert, and a few tokens magnify any model's rounding.
"""

import math
import re
from typing import Any

from ..differences import Difference, largest_share
from ..precision import Precision
from ..rounding import Redraw, wrong_every_time
from .runs import Run

EXPERT_MODULE = re.compile("expert|router|moe")
# Of the limit. A small fault dips under the limit with some tokens, but not as low as this.
STILL_OFF = 1 / 3


class Redraws:
    def __init__(self, model: Any) -> None:
        self.has_experts = any(EXPERT_MODULE.search(name) for name, _ in model.named_modules())
        self.largest_share = 0.0  # that was put down to rounding

    def beyond_rounding(
        self, found: list[Difference], redraw: Redraw, precision: Precision, run: Run
    ) -> list[Difference]:
        """In 16 bits such a difference is so common that a fault must stay at its position. In
        float32 it is so rare that a run which is always wrong somewhere has a fault."""
        may_be_chance = self.has_experts or (precision.is_16_bit and run.has_outliers)
        if found and may_be_chance and math.isfinite(largest_share(found)):
            return self.faults_among(found, redraw, by_position=precision.is_16_bit)
        return found

    def faults_among(
        self, found: list[Difference], redraw: Redraw, by_position: bool
    ) -> list[Difference]:
        faults = wrong_every_time(found, redraw, by_position)
        if not faults:
            self.largest_share = max(self.largest_share, largest_share(found))
        return faults

    def lines(self) -> list[str]:
        if not self.largest_share:
            return []
        cause = ", which can send a token to another expert" if self.has_experts else ""
        return [
            f"some outputs differ by up to {100 * self.largest_share:.3g}%, but not when the tokens"
            f" are drawn again. That was taken for rounding{cause}"
        ]
