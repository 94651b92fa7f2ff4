"""Routed experts. One rounding can send a token to another expert, which moves its output far."""

import re
from typing import Any

from ..differences import Difference, largest_share
from ..precision import Precision
from ..rounding import Redraw, wrong_every_time

EXPERT_MODULE = re.compile("expert|router|moe")


class Experts:
    """Tells a change of expert from a fault. In a model with none, each difference is a fault."""

    def __init__(self, model: Any) -> None:
        self.are_there = any(EXPERT_MODULE.search(name) for name, _ in model.named_modules())
        self.largest_share = 0.0  # that was put down to a change of expert

    def faults_among(
        self, found: list[Difference], redraw: Redraw, precision: Precision
    ) -> list[Difference]:
        if not (found and self.are_there):
            return found
        # No choice of expert gives NaN.
        if not largest_share(found) < float("inf"):
            return found
        faults = wrong_every_time(found, redraw, precision)
        if not faults:
            self.largest_share = max(self.largest_share, largest_share(found))
        return faults

    def lines(self) -> list[str]:
        if not self.largest_share:
            return []
        return [
            f"some outputs differ by up to {100 * self.largest_share:.3g}%, but not when the tokens"
            " are drawn again. That was taken for rounding that sends a token to another expert"
        ]
