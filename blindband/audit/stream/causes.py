"""Once two ways to feed a step are known to differ: which is wrong, and why."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ...core.intervals import Floats, Ints
from ...core.layers import Layer
from ..blackbox import BlackBox
from ..differences import (
    ONLY_SINGLE_TOKENS,
    Difference,
    Outcome,
    largest_share,
    lost_or_leaked,
    past,
    simplest,
)
from ..inputs import holds_ids
from ..plan import Plan, Planner
from ..precision import BFLOAT16, EXACT, Precision
from ..schedules import Schedule
from .steps import Stream


@dataclass(frozen=True)
class Causes:
    stream: Stream
    planner: Planner
    plan: Plan
    stack: Sequence[Layer]
    precision: Precision
    atol: float | None

    def lines(self, differences: list[Difference], equals_reference: bool) -> list[str]:
        """Only the stack or the reference can tell which of the two ways is wrong."""
        found = simplest(differences)
        which = "either may be the wrong one: reference= would tell"
        if equals_reference:
            which = "the first equals the reference, so the second is wrong"
        if np.isfinite(found.amounts[0]):
            with suppress(ValueError):  # the difference stands, though its cause is not found
                if self.stack and (lines := self._changes_of_reach(found)):
                    return lines
        return [which, *self.rounding_inside(differences, self.precision)]

    def rounding_inside(self, found: list[Difference], precision: Precision) -> list[str]:
        """A line if 16 bits could explain all the differences. A step may use them inside, whatever
        type its outputs show; and on token ids, its rounding is not measured."""
        is_ruled_out = precision == BFLOAT16 and not holds_ids(self.stream.tokens)  # by measuring
        if is_ruled_out or precision == EXACT or self.atol is not None:
            return []
        if past(found, BFLOAT16.ceiling):
            return []
        amount = max(x.amounts.max() for x in found)
        return [
            f"the outputs were judged in {precision.name}. They differ by up to {amount:.1e}, or"
            f" {100 * largest_share(found):.2g}%, which 16-bit arithmetic inside could explain: to"
            " allow that, pass atol="
        ]

    def _changes_of_reach(self, found: Difference) -> list[str]:
        stream, i = self.stream, found.position

        def moves(schedule: Schedule, changed: Ints) -> Floats:
            def row(tokens: Floats) -> Floats:
                return stream.finite_outputs(schedule, tokens)[i : i + 1]

            box = BlackBox(row, stream.tokens, self.atol or 0.0, any_length=True)
            return box.moves(0, changed)[0]

        rounding = self.precision.eps * found.sizes[0]
        lines = lost_or_leaked(found, self.stack, self.plan, moves, rounding)
        drafts = np.arange(stream.n, len(stream.tokens))
        if any(call.drafts for call in found.schedule) and moves(found.schedule, drafts).any():
            lines.insert(0, f"leaked: output {i} moves with a draft that was trimmed")
        return lines

    def advice(
        self, outcome: Outcome, wrong: list[Difference], miscounted: list[Schedule]
    ) -> list[str]:
        """The argument that would leave out each way that failed or raised, if one would."""
        failed = [*(x.schedule for x in wrong), *miscounted]
        every = [*failed, *outcome.errors]

        spoilt = {*(x.way for x in wrong), *miscounted}
        right = [x for x in [self.plan.baseline, *outcome.rows] if x not in spoilt]
        whole = [x for x in right if sum(call.tokens for call in x) == self.stream.n]
        unit = math.gcd(*(call.tokens for x in whole for call in x[:-1]))
        if unit > self.stream.unit and all(any(call.tokens % unit for call in x) for x in every):
            return [
                f"Only multiples of {unit} tokens are right; if that is meant, pass multiple_of="
            ]

        is_in_trim = all(any(call.drafts for call in x) for x in every)  # which would go untried
        only_chunks_raised = all(map(self.planner.ends_in_a_chunk, outcome.errors))
        if only_chunks_raised and not is_in_trim and not any(map(self.planner.is_decoding, failed)):
            return [ONLY_SINGLE_TOKENS]
        return []
