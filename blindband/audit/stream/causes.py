"""Once two ways to feed a step are known to differ: which is wrong, and why."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...core.intervals import Floats, Ints
from ...core.layers import Layer
from ..blackbox import BlackBox
from ..differences import Difference, lost_or_leaked, run_schedules, simplest
from ..inputs import holds_ids
from ..plan import Plan
from ..precision import Precision
from ..rounding import near_the_limit, wrong_every_time
from ..schedules import Schedule
from .steps import ROWS, Stream

MOVES_WITH_THE_TOKENS = (
    "with x shuffled, that output is not always wrong. In 16 bits, one rounding can send a token"
    " to another expert: try it in float32"
)


@dataclass(frozen=True)
class Causes:
    stream: Stream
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
                if self.precision.is_16_bit and self._moves_with_the_tokens(found):
                    return [which, MOVES_WITH_THE_TOKENS]
        return [which, *self.near_the_limit(differences, self.precision)]

    def near_the_limit(self, differences: list[Difference], precision: Precision) -> list[str]:
        """On floats in a finer type, rounding has been measured, and was too little."""
        if precision.is_16_bit or holds_ids(self.stream.tokens):
            return near_the_limit(differences, precision, self.atol)
        return []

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

    def _moves_with_the_tokens(self, found: Difference) -> bool:
        stream = self.stream

        def redraw(draw: int, _: list[Difference]) -> list[Difference]:
            tokens = np.random.default_rng(draw).permutation(stream.tokens)
            right = {ROWS: stream.outputs(self.plan.baseline, tokens)}
            advance, share = partial(stream.advance, tokens), self.precision.recut
            return run_schedules(advance, [found.way], right, share, self.atol).differences

        return not wrong_every_time([found], redraw, by_position=True)
