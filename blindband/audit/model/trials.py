"""Runs of a model in which every layer is fed the same random states.

So one pass tries all the layers, and none hides another.
"""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np

from ...core.intervals import Floats, Ints
from ...core.layers import Layer
from ...describe import stack_text
from ..differences import Outputs, call_by_call, joined
from ..precision import check_repeats
from ..rounding import nudge
from ..schedules import Schedule
from .harness import EMBEDDING, FINAL, Harness, Inputs
from .runs import Run

Block = tuple[Layer, ...]  # what one of the model's layers should read. LongCat's attend twice.
JITTER_SPREAD = 4  # rounding in the past may be this many times what it is in the future
WHY_IT_MAY_VARY = (
    "It is in eval mode. A GPU may add in any order: try torch.use_deterministic_algorithms(True)"
)


class Trials:
    def __init__(
        self,
        harness: Harness,
        run: Run,
        blocks: list[Block],
        masks: list[Block],
        atol: float | None,
    ) -> None:
        self.harness = harness
        self.run = run
        self.atol = atol
        self.blocks = blocks  # what each layer reads of its own input
        self.masks = masks  # the same, but for a layer that reuses keys: what it reads of those
        self.n = harness.n
        self.positions = np.arange(self.n)
        self.one_pass = run.plan.baseline
        self.rng = np.random.default_rng(0)

        self.tokens = self.rng.choice(harness.words, self.n)
        self.embedded = self.outputs(Inputs(self.tokens, None), self.one_pass)[EMBEDDING]
        self.states = self.noise()
        inputs = Inputs(self.tokens, [self.states] * len(blocks))
        self.base = self.outputs(inputs, self.one_pass)
        for part, again in self.outputs(inputs, self.one_pass).items():
            if not np.isfinite(again).all():
                raise ValueError(f"{self.name(part)} has NaN or infinity")
            allowed = self.stray(again)
            check_repeats(self.name(part), self.base[part], again, allowed, WHY_IT_MAY_VARY)

    def stray(self, outputs: Floats) -> float:
        """How far rounding can move outputs that do not read what was changed."""
        return max(self.harness.precision.stray * float(np.abs(outputs).max()), self.atol or 0.0)

    def name(self, part: Any) -> str:
        if part in (EMBEDDING, FINAL):
            return str(part)
        return f"layer {part}, {stack_text(self.blocks[part])}"

    def outputs(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        calls = list(call_by_call(partial(self.harness.advance, inputs), schedule))
        return {part: joined(calls, part) for part in calls[0]}

    def noise(self) -> Floats:
        """States of the size that the first layer is used to."""
        return self.rng.standard_normal(self.embedded.shape) * float(self.embedded.std() or 1)

    def for_a_rerun(self, new_tokens: bool) -> tuple[Ints, Floats]:
        """New tokens and states; or else the first ones, nudged."""
        if new_tokens:
            return self.rng.choice(self.harness.words, self.n), self.noise()
        return self.tokens, self.states + nudge(self.states, self.harness.precision, self.rng)

    def moves(
        self,
        changed: Collection[int],
        cols: Ints,
        schedule: Schedule,
        shrink: float = 1,
        with_positions: bool = True,
    ) -> Outputs:
        """For each part, [i, c]: how far output i moves when these layers' input cols[c] changes.

        If they are all the layers, the token changes too. The other inputs are divided by `shrink`.
        """
        depth, words = len(self.blocks), self.harness.words
        states, other_states = self.noise() / shrink, self.noise()
        picks = self.rng.integers(len(words), size=self.n)
        other_picks = (picks + 1) % len(words) if len(changed) == depth else picks

        def changed_at(j: int) -> Outputs:
            here = self.positions == j
            new = np.where(here[:, None], other_states, states)
            fed = [new if k in changed else states for k in range(depth)]
            tokens = words[np.where(here, other_picks, picks)]
            ran = self.outputs(Inputs(tokens, fed, with_positions), schedule)
            return dict(enumerate(fed)) | ran  # a layer for images is skipped, and changes nothing

        base, columns = changed_at(-1), defaultdict[Any, list[Floats]](list)
        for j in cols:
            for part, values in changed_at(j).items():
                columns[part].append(np.abs(values - base[part]).max(axis=1))
        return {x: self._without_jitter(np.column_stack(columns[x]), cols, base[x]) for x in base}

    def _without_jitter(self, moves: Floats, cols: Ints, base: Floats) -> Floats:
        """Routed experts round differently when any token changes expert, even a later one."""
        in_future = moves[np.arange(len(moves))[:, None] < cols].max(initial=0.0)
        jitter = min(JITTER_SPREAD * in_future, self.stray(base))
        return np.where(moves > jitter, moves, 0.0)

    def rounding(self, part: Any) -> Floats:
        return self.harness.precision.least_moves(self.base.get(part, self.embedded))
