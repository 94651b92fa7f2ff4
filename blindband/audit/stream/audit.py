"""Hold a cache or a state to one rule: however the sequence is cut into calls, and whatever came
before it, the outputs are the same."""

import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ...core.arrays import Array, host, no_grad
from ...core.exact import support
from ...core.intervals import Floats, Ints, holds
from ...core.layers import Layer
from ...core.stacks import check_context
from ...describe import counted, stack_text
from ...read.text import StackLike, layers_of
from .. import schedules
from ..blackbox import BlackBox, Function
from ..inputs import non_finite_rows
from ..length import enough_to_pass
from ..messages import CallFailed, attempt, failure, held_back
from ..precision import check_atol, precision_between
from ..reach import check_reach
from ..schedules import Difference, Schedule, first_difference, in_pieces, schedule_text, simplest
from .steps import Step, Stream, Trim, places_to_try

__tracebackhide__ = True  # pytest shows the caller's line, not ours

# Runs of x, to tell a state from noise. Noise puts the early ones farther from the last than all
# the late ones are only once in 1,820 times.
REPEATS, EARLY, LATE = 24, 4, 12
EVERY_INPUT_UP_TO = 1024  # positions, if x is fed in one call: the reach takes a call for each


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

    with no_grad(x):
        audit = StreamAudit(stream, layers, atol, chunked)
        audit.check_fresh_starts()
        refusals: list[ValueError] = []
        if layers:
            with held_back(refusals):
                audit.check_reach()
        with held_back(refusals):
            audit.check_schedules()
        if reference:
            with held_back(refusals):
                audit.check_against(reference)
    _refuse_a_poor_x(stream, layers)
    if refusals:
        raise refusals[0]
    if not (audit.schedules or reference):
        audit.caveats.append(
            "there is only one way to cut x into calls, so none was compared: pass reference=, a"
            " function of the whole sequence"
        )
    if trim and not any(call.drafts for schedule in audit.schedules for call in schedule):
        audit.caveats.append(f"trim was never called: x needs {2 * stream.unit} positions or more")
    for caveat in audit.caveats:
        warnings.warn(caveat, stacklevel=2)


def _refuse_a_poor_x(stream: Stream, stack: Sequence[Layer]) -> None:
    if (stream.tokens[: stream.n] == stream.tokens[0]).all():
        raise ValueError("x is the same at every position, so a lost token could not show")
    enough, widest = enough_to_pass(stack)
    if widest and stream.n < enough:
        raise ValueError(
            f"x is too short: {stream.n} positions do not pass {stack_text([widest])}, so nothing"
            f" is evicted. Use {enough} or more"
        )


class StreamAudit:
    def __init__(
        self, stream: Stream, stack: Sequence[Layer], atol: float | None, chunked: bool
    ) -> None:
        self.stream = stream
        self.stack = stack
        self.atol = atol
        self.places = places_to_try(stream.n, stack)
        self.schedules = stream.schedules(self.places, chunked)
        self.caveats: list[str] = []
        size = "a token" if stream.unit == 1 else f"{stream.unit} tokens"
        self.fed = "fed in one call" if len(stream.baseline) == 1 else f"fed {size} at a time"

        try:
            self.right = self._run_baseline()
        except CallFailed as error:
            raise ValueError(f"{error}{stream.advice_on_longest()}") from error.__cause__
        if len(self.right) < 2 or (stack and len(self.right) != stream.n):
            needed = f"an array of length {stream.n}, as a stack is given" if stack else "2 or more"
            raise ValueError(
                f"{self.fed}, step returns {counted(len(self.right), 'row')} for {stream.n} tokens."
                f" It must return {needed}, with positions on axis 0 and no batch"
            )
        if (spoilt := non_finite_rows(self.right)).any():
            place = f"{self.fed}, output {spoilt.argmax()} is NaN or infinite"
            raise failure(["step returns NaN or infinity for a finite x", place])
        self.precision = precision_between(stream.template, self.right)
        self.share = self.precision.recut  # of an output's size, that rounding may change

    def _run_baseline(self) -> Floats:
        return self.stream.outputs(self.stream.baseline, self.stream.tokens)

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
            stream.pieces(in_pieces(length, stream.baseline[0].tokens), stream.tokens[::-1])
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
        return first_difference(self.stream.baseline, [outputs], right, self.share, self.atol)

    def _has_a_trend(self, runs: list[Floats]) -> bool:
        """As x is run again and again, a leftover state settles or drifts. Noise has no order."""
        rows = min(map(len, runs))
        *earlier, last = (np.nan_to_num(run[:rows]) for run in runs)
        distances = [
            np.linalg.norm(run - last) if self._rerun_difference(run, last) else 0.0
            for run in earlier
        ]
        return bool(min(distances[:EARLY]) >= max(distances[-LATE:]))

    def check_reach(self) -> None:
        stream = self.stream
        x = stream.given(stream.tokens[: stream.n])
        box = BlackBox(lambda x: stream.outputs(stream.baseline, host(x)), x, self.atol or 0.0)
        in_one_call, cols = len(stream.baseline) == 1, self.places
        if in_one_call and stream.n <= EVERY_INPUT_UP_TO:
            cols = np.arange(stream.n)
        if len(cols) < stream.n:
            self.caveats.append(
                f"the reach was checked for {len(cols)} of {stream.n:,} inputs: for all of them,"
                " use a shorter x, or assert_reach"
            )
        self.caveats += check_reach(box, cols, self.stack, f"step, {self.fed},")

    def check_schedules(self) -> None:
        stream = self.stream
        differences, counts, errors = [], [], {}
        for schedule in self.schedules:
            try:
                pieces = stream.pieces(schedule, stream.tokens)
            except CallFailed as error:  # a difference under another schedule would say more
                errors[schedule] = error
                continue
            if found := first_difference(schedule, pieces, self.right, self.share, self.atol):
                differences.append(found)
            rows = sum(map(len, pieces))
            if sum(call.tokens for call in schedule) == stream.n and rows != len(self.right):
                counts.append(
                    f"fed {schedule_text(schedule)}, step returns {counted(rows, 'row')} in all,"
                    f" but {len(self.right)} when {self.fed}"
                )
        if differences:
            found = simplest(differences)
            title = f"step gives other outputs than when x is {self.fed}"
            cause = self._cause(found) or found.rounding_lines(self.precision, self.atol)
            raise failure([title, str(found), *counts[:1], *cause])
        if errors:
            first = next(iter(errors.values()))
            advice = stream.advice_on_sizes(self.schedules, raised=errors.keys())
            raise ValueError(f"{first}{advice}") from first.__cause__
        self.caveats += [f"{line}. The rows that both have agree" for line in counts[:1]]

    def check_against(self, reference: Function) -> None:
        stream, ours = self.stream, self.right
        x = stream.given(stream.tokens[: stream.n])
        theirs = stream.rows(attempt("the reference", reference, x), "the reference")
        if not len(theirs) or not np.isfinite(theirs).all():
            raise ValueError("the reference returned no rows, or NaN or infinity")
        share = max(self.share, precision_between(stream.template, theirs).recut)
        title = "step gives other outputs than the reference"
        if found := first_difference(stream.baseline, [ours], theirs, share, self.atol):
            raise failure([title, f"{self.fed}, {found.off}"])
        counts = f"step returns {len(ours)} rows in all, and the reference {len(theirs)}"
        if len(ours) > len(theirs):
            raise failure([title, counts])
        if len(ours) < len(theirs):  # as when it waits for a look-ahead
            self.caveats.append(f"{counts}. The rows that both have agree")

    def _cause(self, found: Difference) -> list[str]:
        """Which inputs the first wrong output has lost or gained under that schedule."""
        if self.stack and np.isfinite(found.amount):
            with suppress(ValueError):  # the difference stands, though its cause is not found
                return self._changes_of_reach(found)
        return []

    def _changes_of_reach(self, found: Difference) -> list[str]:
        stream, i = self.stream, found.position
        reach = support(self.stack, stream.n, i)
        edges = np.add.outer([*reach[0], *reach[-1]], (-1, 0, 1))
        cols = np.union1d(self.places, edges.clip(0, stream.n - 1))
        drafts = np.arange(stream.n, len(stream.tokens))

        def moves(schedule: Schedule, changed: Ints) -> Floats:
            def row(tokens: Floats) -> Floats:
                return stream.outputs(schedule, tokens)[i : i + 1]

            box = BlackBox(row, stream.tokens, self.atol or 0.0, any_length=True)
            return box.moves(0, changed)[0]

        due = moves(stream.baseline, cols) / (self.precision.eps * found.size)
        seen = moves(found.schedule, cols)
        lines = schedules.lost_or_leaked(i, cols, holds(reach, cols), seen, due)
        if moves(found.schedule, drafts).any():
            lines.insert(0, f"leaked: output {i} moves with a draft that was trimmed")
        return lines
