"""A model's cache: every layer gives the outputs of one pass, however the sequence is cut."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...core.exact import support
from ..differences import (
    Difference,
    Outputs,
    lost_or_leaked,
    near_the_ends,
    run_schedules,
    simplest,
)
from ..edges import CHUNK_TOKENS, PAST_AN_EDGE, around_an_edge, through_an_edge
from ..messages import CallFailed
from ..precision import shares_off
from ..schedules import FEW_TOKENS, Schedule, conversations, first_turn, in_pieces, prefill_then
from .harness import EMBEDDING, FINAL, Inputs
from .layerwise import SHRINKS
from .positions import rope_lines
from .trials import Trials

SHORT_PREFILL = 2
CHUNKS_MAY_ERR = 32  # times as much as single tokens did
MOST_CALLS_FOR_A_CAUSE = 1000  # beyond these, only the inputs near the ends of the reach are tried
ONLY_SINGLE_TOKENS = "Single tokens are right; to check only those, pass chunked=False"
LOUD_EVERY = 3  # positions near an edge; see `_few_loud_keys`
LOUD_KEY_LOST = 0.1  # of an output's size. One lost of a dozen loud keys moves it by more.


class CacheAudit:
    def __init__(self, trials: Trials, edges: Sequence[int], chunked: bool) -> None:
        self.trials = trials
        self.edges = edges
        self.chunked = chunked
        self.precision = trials.harness.precision

    def faults(self) -> list[str]:
        """Raises NoCache if the model has none."""
        schedules = self._schedules()
        decoding = [x for x in schedules if x == first_turn(x)]
        chunks = [x for x in schedules if x != first_turn(x)]
        if not self.chunked:
            decoding, chunks = [*decoding, *map(first_turn, chunks)], []
        found = self._differences(decoding, self.precision.recut)
        if not found and chunks:
            found = self._with_chunks(chunks, sample=decoding[0])
        if not found and self.trials.harness.is_long:
            found = self._with_a_few_loud_keys()

        if in_decoding := [x for x in found if x.schedule == first_turn(x.schedule)]:
            return self._lines(simplest(in_decoding), "cached decoding")
        if found:
            what = "a call of several tokens on top of a cache"
            return [*self._lines(simplest(found), what), ONLY_SINGLE_TOKENS]
        return []

    def _schedules(self) -> list[Schedule]:
        """Cut where the cache is nearly empty, about to fill up, and past full."""
        n = self.trials.n
        if self.trials.harness.is_long:
            return [x for at in self.edges for x in through_an_edge(n, at) + around_an_edge(n, at)]
        filling = max(self.edges, default=n // 3)
        cuts = sorted({SHORT_PREFILL, max(filling - 1, SHORT_PREFILL), n - FEW_TOKENS})
        return [
            *prefill_then(n, cuts, 1, longest=n),
            *prefill_then(n, cuts, n, longest=n),
            *conversations(n, cuts, longest=n),
            in_pieces(n, CHUNK_TOKENS),
        ]

    def _differences(
        self,
        schedules: list[Schedule],
        share: float,
        trial: tuple[Inputs, Outputs] | None = None,
    ) -> list[Difference]:
        """If there is none, any error of the model is raised. `trial` is other inputs than the
        usual ones, and one pass's outputs for them."""
        inputs, right = trial or (self.trials.inputs, self.trials.base)
        advance = partial(self.trials.harness.advance, inputs)
        outcome = run_schedules(advance, dict.fromkeys(schedules), right, share, self.trials.atol)
        if outcome.errors and not outcome.differences:
            raise next(iter(outcome.errors.values()))
        return outcome.differences

    def _with_chunks(self, schedules: list[Schedule], sample: Schedule) -> list[Difference]:
        """A lost state may be a small part of the output, so allow little more than this sample of
        decoding needs."""
        trials = self.trials
        decoded = trials.run(trials.inputs, sample).items()
        error = max(shares_off(x, trials.base[part][: len(x)]).max() for part, x in decoded)
        share = min(self.precision.recut, CHUNKS_MAY_ERR * max(error, self.precision.eps))
        try:
            return self._differences(schedules, share)
        except CallFailed as raised:
            raise ValueError(f"{raised}. {ONLY_SINGLE_TOKENS}") from raised.__cause__

    def _with_a_few_loud_keys(self) -> list[Difference]:
        """One key among thousands is lost in an output's rounding. So make all the states tiny but
        a few: some of those that are evicted past an edge, and some that are written there."""
        trials = self.trials
        since_an_edge = np.subtract.outer(trials.positions, [0, *self.edges])
        is_near = ((since_an_edge >= 0) & (since_an_edge < PAST_AN_EDGE)).any(axis=1)
        is_loud = is_near & (trials.positions % LOUD_EVERY == 0)
        states = trials.noise() / np.where(is_loud, 1, SHRINKS[-1])[:, None]
        inputs = Inputs(trials.inputs.tokens, [states] * len(trials.blocks))
        schedules = [x for edge in self.edges for x in through_an_edge(trials.n, edge, FEW_TOKENS)]
        if not self.chunked:
            schedules = [x for x in schedules if x == first_turn(x)]
        trial = inputs, trials.run(inputs, trials.one_pass)
        return self._differences(schedules, LOUD_KEY_LOST, trial)

    def _lines(self, found: Difference, what: str) -> list[str]:
        trials = self.trials
        blame = self._changes_of_reach(found) or [
            "either may be the wrong one, though the one pass has the right reach",
            *found.rounding_lines(self.precision, trials.atol),
        ]
        return [
            f"{trials.name(found.part)}: {what} differs from one pass",
            found.against("fed in one call"),
            *blame,
            *rope_lines(trials.harness.model.config, trials.n),
        ]

    def _changes_of_reach(self, found: Difference) -> list[str]:
        """Which inputs a layer's first wrong output has lost or gained under that schedule."""
        if found.part in (EMBEDDING, FINAL):
            return []
        trials, k, i = self.trials, found.part, found.position
        reach, cols = support(trials.masks[k], trials.n, i), trials.positions
        if trials.harness.is_long or trials.n * len(found.schedule) > MOST_CALLS_FOR_A_CAUSE:
            cols = near_the_ends(reach, trials.n)
        every_layer = range(len(trials.blocks))
        moves = trials.moves(every_layer, cols, found.schedule)[k][i]
        due = trials.moves(every_layer, cols, trials.one_pass)[k][i] / trials.rounding(k)[i]
        return lost_or_leaked(i, cols, reach, moves, due)
