"""Hold a cache or a state to one rule: however the sequence is cut into calls, and whatever came
before it, the outputs are the same."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ...core.arrays import Array, host, no_grad
from ...core.exact import support
from ...core.intervals import Floats, Ints
from ...core.layers import Layer
from ...core.stacks import check_context
from ...describe import counted
from ...progress import Progress
from ...read.text import StackLike, layers_of
from ..blackbox import BlackBox, Function
from ..differences import (
    Difference,
    first_difference,
    lost_or_leaked,
    near_the_ends,
    run_schedules,
    simplest,
)
from ..inputs import Values
from ..length import refuse_if_nothing_is_evicted
from ..messages import CallFailed, attempt, failure, held_back
from ..precision import check_atol, gaps, precision_between
from ..reach import check_reach
from ..schedules import Schedule, in_pieces, schedule_text
from .cuts import Cuts
from .steps import ROWS, Step, Stream, Trim

__tracebackhide__ = True  # pytest shows the caller's line, not ours

# Runs of x, to tell a state from noise. Noise puts the early ones farther from the last than all
# the late ones are only once in 1,820 times.
REPEATS, EARLY, LATE = 24, 4, 12
ONE_WAY = (
    "there is only one way to cut x into calls, so none was compared: pass reference=, a function"
    " of the whole sequence"
)


def assert_stream(
    step: Step,
    x: Array,
    stack: StackLike | None = None,
    *,
    trim: Trim | None = None,
    longest: int | None = None,
    atol: float | None = None,
    reference: Function | None = None,
    multiple_of: int = 1,
    chunked: bool = True,
) -> None:
    """Raise an AssertionError that names the simplest schedule that fails, unless x gives the same
    outputs however it is cut into calls of step(chunk, state) -> (outputs, state), and the same as
    reference(x), if that is given.

    With chunked=False, only single tokens follow the first call.
    """
    stream = Stream(step, x, trim, longest, multiple_of)
    check_atol(0 if atol is None else atol)
    if not (reference is None or callable(reference)):
        raise ValueError("reference must be a function of the whole sequence")
    layers = [] if stack is None else layers_of(stack)
    check_context(layers, stream.n)

    cuts = Cuts(stream, layers, chunked)
    refusals: list[ValueError] = []
    progress = Progress("assert_stream: fresh starts")
    with no_grad(x), progress.shown():
        audit = StreamAudit(stream, cuts, layers, atol)
        audit.check_fresh_starts()
        if layers:
            progress.step = "assert_stream: the reach"
            with held_back(refusals):
                audit.check_reach()
        equals_reference = False
        if reference:
            with held_back(refusals):
                audit.check_against(reference)
                equals_reference = True
        with held_back(refusals):
            audit.check_schedules(progress, equals_reference)
    if (stream.tokens[: stream.n] == stream.tokens[0]).all():
        raise ValueError("x is the same at every position, so a lost token could not show")
    refuse_if_nothing_is_evicted(layers, stream.n, "x")
    if refusals:
        raise refusals[0]
    if not (cuts.others or reference):
        if not layers:
            raise ValueError(ONE_WAY)
        audit.caveats.append(ONE_WAY)
    if trim and not any(call.drafts for schedule in cuts.others for call in schedule):
        audit.caveats.append(f"trim was never called: x needs {2 * stream.unit} positions or more")
    for caveat in audit.caveats:
        warnings.warn(caveat, stacklevel=2)


class StreamAudit:
    def __init__(
        self, stream: Stream, cuts: Cuts, stack: Sequence[Layer], atol: float | None
    ) -> None:
        self.stream = stream
        self.cuts = cuts
        self.stack = stack
        self.atol = atol
        self.caveats: list[str] = []
        tokens = cuts.baseline[0].tokens
        size = "a token" if tokens == 1 else f"{tokens} tokens"
        self.fed = "fed in one call" if len(cuts.baseline) == 1 else f"fed {size} at a time"

        try:
            self.right = self._run_baseline()
        except CallFailed as error:
            raise ValueError(f"{error}{self._advice_on_longest()}") from error.__cause__
        if len(self.right) < 2 or (stack and len(self.right) != stream.n):
            needed = f"an array of length {stream.n}, as a stack is given" if stack else "2 or more"
            raise ValueError(
                f"{self.fed}, step returns {counted(len(self.right), 'row')} for {stream.n} tokens."
                f" It must return {needed}, with positions on axis 0 and no batch"
            )
        if (spoilt := np.isnan(self.right).any(axis=1)).any():
            place = f"{self.fed}, output {spoilt.argmax()} is NaN"
            raise failure(["step returns NaN for a finite x", place])
        if (infinite := np.isinf(self.right).all(axis=1)).any():
            self.caveats.append(
                f"{counted(infinite.sum(), 'output')}, from output {infinite.argmax()} on, had no"
                " finite number to compare"
            )
        self.precision = precision_between(stream.template, self.right)
        self.share = self.precision.recut  # of an output's size, that rounding may change

    def _run_baseline(self) -> Floats:
        return self.stream.outputs(self.cuts.baseline, self.stream.tokens)

    def _advice_on_longest(self) -> str:
        """For a step that raised on the baseline: whether smaller calls get through."""
        try:
            self.stream.outputs(in_pieces(self.stream.n, self.stream.unit), self.stream.tokens)
        except CallFailed:
            return ""
        return ". Smaller calls do run: if a call may take only so many tokens, pass longest="

    def check_fresh_starts(self) -> None:
        """x gives the same outputs after itself, after other tokens, and after fewer of those."""
        for length in (0, self.stream.n, self.stream.n - self.stream.unit):
            if leftover := self._leftover_after(length):
                title = "a sequence's outputs depend on the sequence before it"
                before = "other tokens" if length else "a first run of x"
                hint = "something lives outside the state, or is not reset when the state is None"
                raise failure([title, f"after {before}, {leftover}", hint])

    def _leftover_after(self, length: int) -> str:
        """What goes wrong with x after a sequence of this many other tokens."""
        stream = self.stream
        try:
            stream.outputs(in_pieces(length, self.cuts.baseline[0].tokens), stream.tokens[::-1])
        except CallFailed as error:  # a sequence that ends in an error must leave no trace either
            self.caveats.append(f"x was not run after a whole sequence of other tokens: {error}")
        try:
            again = self._run_baseline()
            if not (found := self._rerun_difference(again, self.right)):
                return ""
            if self._has_a_trend([again, *(self._run_baseline() for _ in range(REPEATS))]):
                return found.off
        except CallFailed as error:  # as when a cache that is never cleared overflows
            return f"x no longer runs: {error}"
        raise ValueError(
            f"step is not repeatable: two runs on the same x differ by {found.amount:.1e}, and"
            " further runs jump about. Turn off dropout, and keep all that changes, such as a"
            " count of positions, in the state"
        )

    def _rerun_difference(self, outputs: Floats, right: Floats) -> Difference | None:
        return first_difference(outputs, right, self.share, self.atol)

    def _has_a_trend(self, runs: list[Floats]) -> bool:
        """As x is run again and again, a leftover state settles or drifts. Noise has no order."""
        rows = min(map(len, runs))
        *earlier, last = (np.nan_to_num(run[:rows]) for run in runs)
        distances = [
            np.linalg.norm(gaps(run, last)) if self._rerun_difference(run, last) else 0.0
            for run in earlier
        ]
        return bool(min(distances[:EARLY]) >= max(distances[-LATE:]))

    def _finite_outputs(self, schedule: Schedule, tokens: Values) -> Floats:
        """With 0 for any infinity, so that the moves of the other features can be seen."""
        outputs = self.stream.outputs(schedule, tokens)
        return np.where(np.isinf(outputs), 0, outputs)

    def check_reach(self) -> None:
        stream, cols = self.stream, self.cuts.inputs
        x = stream.given(stream.tokens[: stream.n])
        box = BlackBox(
            lambda x: self._finite_outputs(self.cuts.baseline, host(x)), x, self.atol or 0
        )
        if len(cols) < stream.n:
            self.caveats.append(
                f"the reach was checked for {len(cols)} of {stream.n:,} inputs: for all of them,"
                " use assert_reach"
            )
        self.caveats += check_reach(box, cols, self.stack, f"step, {self.fed},")

    def check_against(self, reference: Function) -> None:
        stream, ours = self.stream, self.right
        x = stream.given(stream.tokens[: stream.n])
        theirs = stream.rows(attempt("the reference", reference, x), "the reference")
        if not len(theirs) or np.isnan(theirs).any():
            raise ValueError("the reference returned no rows, or NaN")
        share = max(self.share, precision_between(stream.template, theirs).recut)
        title = "step gives other outputs than the reference"
        if found := first_difference(ours, theirs, share, self.atol):
            raise failure([title, f"{self.fed}, {found.off}"])
        counts = f"step returns {len(ours)} rows in all, and the reference {len(theirs)}"
        if len(ours) > len(theirs):
            raise failure([title, counts])
        if len(ours) < len(theirs):  # as when it waits for a look-ahead
            self.caveats.append(f"{counts}. The rows that both have agree")

    def check_schedules(self, progress: Progress, equals_reference: bool) -> None:
        stream = self.stream
        advance = partial(stream.advance, stream.tokens)
        ways = progress.counting("assert_stream: cut", self.cuts.others)
        outcome = run_schedules(advance, ways, {ROWS: self.right}, self.share, self.atol)
        counts = [
            f"fed {schedule_text(schedule)}, step returns {counted(rows, 'row')} in all, but"
            f" {len(self.right)} when {self.fed}"
            for schedule, rows in outcome.rows.items()
            if sum(call.tokens for call in schedule) == stream.n and rows != len(self.right)
        ]
        if outcome.differences:
            found = simplest(outcome.differences)
            title = "step gives different outputs for two ways to feed x"
            blame = self._blame(found, equals_reference)
            raise failure([title, found.against(self.fed), *counts[:1], *blame])
        if outcome.errors:
            first = next(iter(outcome.errors.values()))
            advice = self.cuts.advice_on_sizes(raised=outcome.errors.keys())
            raise ValueError(f"{first}{advice}") from first.__cause__
        self.caveats += [f"{line}. The rows that both have agree" for line in counts[:1]]

    def _blame(self, found: Difference, equals_reference: bool) -> list[str]:
        """Only the stack or the reference can tell which of the two ways is wrong."""
        if self.stack and np.isfinite(found.amount):
            with suppress(ValueError):  # the difference stands, though its cause is not found
                if lines := self._changes_of_reach(found):
                    return lines
        if equals_reference:
            which = "the first equals the reference, so the second is wrong"
        else:
            which = "either may be the wrong one: reference= would tell"
        return [which, *found.rounding_lines(self.precision, self.atol)]

    def _changes_of_reach(self, found: Difference) -> list[str]:
        """Which inputs the first wrong output has lost or gained under that schedule."""
        stream, i = self.stream, found.position
        reach = support(self.stack, stream.n, i)
        cols = np.union1d(self.cuts.places, near_the_ends(reach, stream.n))
        drafts = np.arange(stream.n, len(stream.tokens))

        def moves(schedule: Schedule, changed: Ints) -> Floats:
            def row(tokens: Floats) -> Floats:
                return self._finite_outputs(schedule, tokens)[i : i + 1]

            box = BlackBox(row, stream.tokens, self.atol or 0.0, any_length=True)
            return box.moves(0, changed)[0]

        due = moves(self.cuts.baseline, cols) / (self.precision.eps * found.size)
        lines = lost_or_leaked(i, cols, reach, moves(found.schedule, cols), due)
        if moves(found.schedule, drafts).any():
            lines.insert(0, f"leaked: output {i} moves with a draft that was trimmed")
        return lines
