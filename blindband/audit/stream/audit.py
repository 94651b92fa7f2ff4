"""Hold a cache or a state to one rule: however the sequence is cut into calls, and whatever came
before it, the outputs are the same."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ...core.arrays import Array, host, no_grad
from ...core.intervals import Floats
from ...core.layers import Layer
from ...core.stacks import check_context
from ...describe import counted
from ...progress import Progress
from ...read.text import StackLike, layers_of
from ..blackbox import BlackBox, Function
from ..differences import (
    Difference,
    Outcome,
    complexity,
    difference,
    largest_share,
    past,
    run_schedules,
    simplest,
)
from ..inputs import Values, holds_ids
from ..length import refuse_if_nothing_is_evicted
from ..messages import CallFailed, attempt, failure, held_back, paragraph
from ..plan import Planner
from ..precision import Precision, check_atol, gaps
from ..reach import check_reach
from ..rounding import coarse_type, rounding_of
from ..schedules import MOST_CALLS, Call, Schedule, in_pieces, schedule_text
from ..tf32 import without_tf32
from .causes import Causes
from .steps import ROWS, Step, Stream, Trim

__tracebackhide__ = True  # pytest shows the caller's line, not ours

# Runs of x, to tell a state from noise. Noise puts the early ones farther from the last than all
# the late ones are only once in 1,820 times.
REPEATS, EARLY, LATE = 24, 4, 12
EVERY_INPUT_UP_TO = 1024  # positions, if x is fed in one call: the reach takes a call for each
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

    planner = Planner(stream.n, chunked, stream.longest, stream.unit, has_trim=bool(trim))
    refusals: list[ValueError] = []
    progress = Progress("assert_stream: fresh starts")
    with no_grad(x), without_tf32(), progress.shown():
        audit = StreamAudit(stream, planner, layers, atol)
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
    others = audit.plan.others
    if not (others or reference):
        if not layers:
            raise ValueError(ONE_WAY)
        audit.caveats.append(ONE_WAY)
    if trim and not any(call.drafts for schedule in others for call in schedule):
        audit.caveats.append(f"trim was never called: x needs {2 * stream.unit} positions or more")
    audit.caveats += coarse_type("step", audit.precision, atol)
    for caveat in audit.caveats:
        warnings.warn(caveat, stacklevel=2)


class StreamAudit:
    def __init__(
        self, stream: Stream, planner: Planner, stack: Sequence[Layer], atol: float | None
    ) -> None:
        self.stream = stream
        self.planner = planner
        self.plan = plan = planner.for_a_step(stack)
        self.stack = stack
        self.atol = atol
        self.caveats: list[str] = []
        self.fed = _fed(plan.baseline)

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
        self.precision = stream.precision_of(self.right)
        self.causes = Causes(stream, planner, plan, stack, self.precision, atol)

    def _run_baseline(self) -> Floats:
        return self.stream.outputs(self.plan.baseline, self.stream.tokens)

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
            stream.outputs(in_pieces(length, self.plan.baseline[0].tokens), stream.tokens[::-1])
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
            f"step is not repeatable: two runs on the same x differ by {found.amounts[0]:.1e}, and"
            " further runs jump about. Turn off dropout, and keep all that changes, such as a"
            " count of positions, in the state"
        )

    def _rerun_difference(self, outputs: Floats, right: Floats) -> Difference | None:
        return difference(outputs, right, self.precision.recut, self.atol)

    def _has_a_trend(self, runs: list[Floats]) -> bool:
        """As x is run again and again, a leftover state settles or drifts. Noise has no order."""
        rows = min(map(len, runs))
        *earlier, last = (np.nan_to_num(run[:rows]) for run in runs)
        distances = [
            np.linalg.norm(gaps(run, last)) if self._rerun_difference(run, last) else 0.0
            for run in earlier
        ]
        return bool(min(distances[:EARLY]) >= max(distances[-LATE:]))

    def check_reach(self) -> None:
        stream = self.stream
        is_cheap = not stream.longest and stream.n <= EVERY_INPUT_UP_TO
        cols = np.arange(stream.n) if is_cheap else self.plan.places
        x = stream.given(stream.tokens[: stream.n])
        way = self.plan.baseline
        if len(way) > MOST_CALLS:  # it is run for each input
            way = self.planner.fewest_calls()
        box = BlackBox(lambda x: stream.finite_outputs(way, host(x)), x, self.atol or 0)
        if len(cols) < stream.n:
            self.caveats.append(
                f"the reach was checked for {len(cols)} of {stream.n:,} inputs: for all of them,"
                " use assert_reach"
            )
        self.caveats += check_reach(box, cols, self.stack, f"step, {_fed(way)},")

    def check_against(self, reference: Function) -> None:
        stream, ours = self.stream, self.right

        def answer(tokens: Values) -> Floats:
            x = stream.given(tokens[: stream.n])
            return stream.rows(attempt("the reference", reference, x), "the reference")

        theirs = answer(stream.tokens)
        if not len(theirs) or np.isnan(theirs).any():
            raise ValueError("the reference returned no rows, or NaN")
        precision = max(self.precision, stream.precision_of(theirs), key=lambda x: x.eps)
        if precision != self.precision:
            self.caveats += coarse_type("the reference", precision, self.atol)
        title = "step gives other outputs than the reference"
        found = difference(ours, theirs, precision.recut, self.atol)
        if found and (left := self._unexplained([found], title, precision, answer)):
            lines = self.causes.rounding_inside(left, precision)
            raise failure([title, f"{self.fed}, {left[0].off}", *lines])
        counts = f"step returns {len(ours)} rows in all, and the reference {len(theirs)}"
        if len(ours) > len(theirs):
            raise failure([title, counts])
        if 2 * len(ours) < len(theirs):
            hint = (
                "a look-ahead may hold back half of them at most: if it is meant, pass a longer x"
            )
            raise failure([title, counts, hint])
        if len(ours) < len(theirs):
            self.caveats.append(f"{counts}. The rows that both have agree")

    def check_schedules(self, progress: Progress, equals_reference: bool) -> None:
        advance = partial(self.stream.advance, self.stream.tokens)
        ways = progress.counting("assert_stream: cut", self.plan.others)
        limit = self.precision.recut
        outcome = run_schedules(advance, ways, {ROWS: self.right}, limit, self.atol)
        title = "step gives different outputs for two ways to feed x"
        wrong = self._unexplained(outcome.differences, title, self.precision)
        miscounted = self._miscounted(outcome)

        lines = [self._count_line(x, outcome.rows[x]) for x in miscounted[:1]]
        if wrong:
            causes = self.causes.lines(wrong, equals_reference)
            lines = [simplest(wrong).against(self.fed), *lines, *causes]
        if lines:
            raise failure([title, *lines, *self.causes.advice(outcome, wrong, miscounted)])
        if outcome.errors:
            first = next(iter(outcome.errors.values()))
            advice = self.causes.advice(outcome, wrong, miscounted)
            raise ValueError(paragraph([str(first), *advice])) from first.__cause__

    def _unexplained(
        self,
        found: list[Difference],
        title: str,
        precision: Precision,
        *references: Callable[[Values], Floats],
    ) -> list[Difference]:
        """What the step's rounding and theirs leave unexplained. If that is nothing, a caveat."""
        stream, left = self.stream, found
        if not found or self.atol is not None or holds_ids(stream.tokens):
            return found
        for f in [*references, lambda x: stream.outputs(self.planner.fewest_calls(), x)]:
            with suppress(CallFailed):  # then its rounding explains nothing
                left = past(left, rounding_of(f, stream.tokens, precision))
        if not left:
            line = (
                f"they are at most {100 * largest_share(found):.2g}% apart, and rounding was"
                " measured to move them about as far. To allow that, pass atol="
            )
            self.caveats.append(paragraph([f"{title}, which rounding could explain", line]))
        return left

    def _miscounted(self, outcome: Outcome) -> list[Schedule]:
        """Those that feed all of x and return other than the baseline's rows, simplest first."""
        whole = [x for x in outcome.rows if sum(call.tokens for call in x) == self.stream.n]
        return sorted((x for x in whole if outcome.rows[x] != len(self.right)), key=complexity)

    def _count_line(self, schedule: Schedule, rows: int) -> str:
        return (
            f"fed {schedule_text(schedule)}, step returns {counted(rows, 'row')} in all, but"
            f" {len(self.right)} when {self.fed}"
        )


def _fed(way: Schedule) -> str:
    if len(way) == 1:
        return "fed in one call"
    return "fed a token at a time" if {*way} == {Call(1)} else f"fed {schedule_text(way)}"
