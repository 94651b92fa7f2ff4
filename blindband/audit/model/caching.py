"""A model's cache: every layer gives the outputs of one pass, however the sequence is cut."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...core.intervals import Floats, Ints
from ..differences import (
    ONLY_SINGLE_TOKENS,
    Difference,
    Outcome,
    Outputs,
    lost_or_leaked,
    run_schedules,
    simplest,
)
from ..messages import CallFailed, paragraph
from ..precision import shares_off
from ..schedules import Schedule
from .harness import EMBEDDING, FINAL, Inputs
from .judge import Judge
from .positions import rope_lines
from .runs import SHRINKS
from .trials import Trials

CHUNKS_MAY_ERR = 32  # times as much as single tokens did


@dataclass(frozen=True)
class Trial:
    """Some schedules, how they are fed, and how far an output may be from that of one pass."""

    schedules: list[Schedule]
    share: float
    with_positions: bool = True
    has_loud_keys: bool = False


class CacheAudit:
    def __init__(self, trials: Trials, judge: Judge) -> None:
        self.trials = trials
        self.judge = judge
        self.run = trials.run
        self.precision = trials.harness.precision

    def faults(self) -> list[str]:
        """Single tokens, then chunks, then loud keys. Raises NoCache if the model has none."""
        run, share = self.run, self.precision.recut
        cuts, chunk_cuts = self._split(run.plan.others)
        loops, chunk_loops = self._split(run.plain_loops)
        plain = Trial(loops, share, with_positions=False)
        lines, decoded = self._first_fault(Trial(cuts, share), plain)
        if lines:
            return lines

        share = self._share_for_chunks(decoded)
        plain = Trial(chunk_loops, share, with_positions=False)
        loud = Trial(run.loud_schedules, self.precision.recut, has_loud_keys=True)
        lines, _ = self._first_fault(Trial(chunk_cuts, share), plain, loud)
        return lines

    def _split(self, schedules: list[Schedule]) -> tuple[list[Schedule], list[Schedule]]:
        """Those with only single tokens after the prompt, and the rest."""
        decoding = [x for x in schedules if self.run.planner.is_decoding(x)]
        return decoding, [x for x in schedules if x not in decoding]

    def _share_for_chunks(self, decoded: Outputs) -> float:
        """A lost state may be a small part of the output, so allow little more than decoding
        needed."""
        right = self.trials.base
        error = max(shares_off(x, right[part][: len(x)]).max() for part, x in decoded.items())
        return min(self.precision.recut, CHUNKS_MAY_ERR * max(error, self.precision.eps))

    def _first_fault(self, *trials: Trial) -> tuple[list[str], Outputs]:
        """Its lines, and the outputs of the first schedule. With no fault, any error is raised."""
        errors: dict[Schedule, CallFailed] = {}
        sample: Outputs = {}
        for trial in (x for x in trials if x.schedules):
            outcome = self._outcome(trial, self.trials.tokens, self.trials.states)
            if faults := self._faults_among(outcome.differences, trial):
                return self._lines(faults, trial), sample
            sample = sample or outcome.sample
            errors |= outcome.errors
        if errors:
            first = next(iter(errors.values()))
            only_chunks_raised = all(map(self.run.planner.ends_in_a_chunk, errors))
            advice = [ONLY_SINGLE_TOKENS] if only_chunks_raised else []
            raise ValueError(paragraph([str(first), *advice])) from first.__cause__
        return [], sample

    def _outcome(self, trial: Trial, tokens: Ints, states: Floats) -> Outcome:
        trials = self.trials
        if trial.has_loud_keys:
            is_loud = np.isin(trials.positions, self.run.loud_keys)
            states = states / np.where(is_loud, 1, SHRINKS[-1])[:, None]
        inputs = Inputs(tokens, [states] * len(trials.blocks), trial.with_positions)
        right = trials.outputs(inputs, trials.one_pass)
        advance = partial(trials.harness.advance, inputs)
        return run_schedules(advance, trial.schedules, right, trial.share, trials.atol)

    def _faults_among(self, found: list[Difference], trial: Trial) -> list[Difference]:
        def rerun(new_tokens: bool, share: float, suspects: list[Difference]) -> list[Difference]:
            ways = list(dict.fromkeys(x.way for x in suspects))
            again = replace(trial, schedules=ways, share=share)
            outcome = self._outcome(again, *self.trials.for_a_rerun(new_tokens))
            unfinished = [x for x in suspects if x.way not in outcome.rows]  # so they still stand
            return outcome.differences + unfinished

        return self.judge.faults(found, trial.share, rerun, "the cache")

    def _lines(self, differences: list[Difference], trial: Trial) -> list[str]:
        trials = self.trials
        in_decoding = [x for x in differences if self.run.planner.is_decoding(x.schedule)]
        found = simplest(in_decoding or differences)
        what = "cached decoding" if in_decoding else "a call of several tokens on top of a cache"
        causes: list[str] = []
        with suppress(CallFailed):  # the difference stands, though its cause is not found
            causes += self._changes_of_reach(found, trial)
            causes += self._which_calls(found, trial)
        no_cause = "either may be the wrong one, though the one pass has the right reach"
        return [
            f"{trials.name(found.part)}: {what} differs from one pass",
            found.against("fed in one call"),
            *(causes or [no_cause]),
            *rope_lines(trials.harness.model.config, trials.n),
            *([] if in_decoding else [ONLY_SINGLE_TOKENS]),
        ]

    def _which_calls(self, found: Difference, trial: Trial) -> list[str]:
        """A line if that output is right when the same inputs are fed in the other way."""
        if "position_ids" not in self.trials.harness.takes or trial.has_loud_keys:
            return []
        other = replace(trial, schedules=[found.schedule], with_positions=not trial.with_positions)
        outcome = self._outcome(other, self.trials.tokens, self.trials.states)
        same_part = (x for x in outcome.differences if x.part == found.part)
        if outcome.errors or any(found.position in x.positions for x in same_part):
            return []
        if trial.with_positions:
            return ["that is with position_ids given; with them left out, it is right"]
        return ["that is with position_ids left out, as in a plain loop; with them, it is right"]

    def _changes_of_reach(self, found: Difference, trial: Trial) -> list[str]:
        if found.part in (EMBEDDING, FINAL):
            return []
        trials, k, i = self.trials, found.part, found.position

        def moves(schedule: Schedule, cols: Ints) -> Floats:
            every_layer = range(len(trials.blocks))
            given = trial.with_positions
            return trials.moves(every_layer, cols, schedule, with_positions=given)[k][i]

        return lost_or_leaked(found, trials.masks[k], self.run.plan, moves, trials.rounding(k)[i])
