"""Running a sequence under each schedule, and explaining how two runs differ."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..core.intervals import Bools, Floats, Ints, Spans, holds, runs
from ..describe import spans_text
from .messages import CallFailed
from .precision import FLOAT32, Precision, gaps, is_whole, sizes_of
from .schedules import Call, Schedule, schedule_text

NEAR_THE_LIMIT = 3  # times the difference that is allowed; right 16-bit models have reached 1.7
CLEAR_MOVE = 16  # times rounding: a move this large cannot vanish by chance

Outputs = dict[Any, Floats]  # by part, each of shape (positions, features). A stream has one part.
Advance = Callable[[int, Call, Any], tuple[Outputs, Any]]  # (start, call, state) -> (them, state)


def call_by_call(advance: Advance, schedule: Schedule) -> list[Outputs]:
    pieces, start, state = [], 0, None
    for done, call in enumerate(schedule):
        try:
            outputs, state = advance(start, call, state)
        except CallFailed as error:
            so_far = schedule_text(schedule[: done + 1])
            raise CallFailed(f"fed {so_far}, {error}") from error.__cause__
        pieces.append(outputs)
        start += call.tokens
    return pieces


def joined(pieces: Sequence[Outputs], part: Any) -> Floats:
    """One part's rows from all the calls, of which some may have returned none."""
    rows = [x[part] for x in pieces if len(x[part])]
    return np.concatenate(rows) if rows else np.empty((0, 0))


@dataclass(frozen=True)
class Difference:
    position: int  # of the first wrong output
    amount: float
    size: float  # of the right output there
    largest_share: float  # that any output is off by
    schedule: Schedule = ()  # up to the call that gave that output
    part: Any = None

    @property
    def off(self) -> str:
        if not np.isfinite(self.amount):
            return f"output {self.position} is NaN or infinite in only one"
        share = f"{100 * self.amount / self.size:.3g}% of its size"
        return f"output {self.position} is off by {self.amount:.1e}, or {share}"

    def against(self, baseline: str) -> str:
        return f"{baseline}, against fed {schedule_text(self.schedule)}: {self.off}"

    def rounding_lines(self, precision: Precision, atol: float | None) -> list[str]:
        """In 16 bits, right code comes close to the limit, so it may now and then pass it."""
        is_near = atol is None and self.largest_share < NEAR_THE_LIMIT * precision.recut
        if not is_near or precision.eps <= FLOAT32.eps:
            return []
        return [
            f"no output is off by more than {100 * self.largest_share:.3g}%, which in"
            f" {precision.name} may be rounding: try it in float32"
        ]


def first_difference(
    outputs: Floats, right: Floats, share: float, atol: float | None
) -> Difference | None:
    """The first row that is off by more than atol, or else by that share of its size. Rows that
    only one side has are not compared, and an infinity equals itself."""
    if not (rows := min(len(outputs), len(right))):
        return None
    amounts = gaps(outputs[:rows], right[:rows])
    if is_whole(outputs) and is_whole(right):
        share = 0.0
    # A barred token's logit, be it -inf or always -3e38, sets no row's size.
    finite = np.where(np.isinf(right), 0.0, right)
    sizes = sizes_of(np.where(steady_features(right), 0.0, finite))[:rows]
    shares = (amounts / np.maximum(sizes[:, None], np.abs(finite[:rows]))).max(axis=1)
    wrong = ~(shares <= share) if atol is None else ~(amounts.max(axis=1) <= atol)
    if not wrong.any():
        return None
    i = int(wrong.argmax())
    return Difference(i, amounts[i].max(), sizes[i], shares.max())


def steady_features(outputs: Floats) -> Bools:
    """Those that are the same in every row; none, if all are."""
    steady = np.asarray((outputs == outputs[0]).all(axis=0))
    return steady & ~steady.all()


@dataclass
class Outcome:
    """What some schedules gave."""

    differences: list[Difference] = field(default_factory=list)
    errors: dict[Schedule, CallFailed] = field(default_factory=dict)
    rows: dict[Schedule, int] = field(default_factory=dict)  # returned in all, by those that ran


def run_schedules(
    advance: Advance,
    schedules: Iterable[Schedule],
    right: Mapping[Any, Floats],
    share: float,
    atol: float | None,
) -> Outcome:
    """Each schedule's first wrong part. An error ends only its own schedule, as a difference under
    another would say more."""
    outcome = Outcome()
    for schedule in schedules:
        try:
            pieces = call_by_call(advance, schedule)
        except CallFailed as error:
            outcome.errors[schedule] = error
            continue
        for part in right:
            ends = np.cumsum([len(x[part]) for x in pieces])
            outcome.rows[schedule] = int(ends[-1])
            if found := first_difference(joined(pieces, part), right[part], share, atol):
                calls = int(ends.searchsorted(found.position + 1)) + 1
                outcome.differences.append(replace(found, schedule=schedule[:calls], part=part))
                break
    return outcome


def simplest(differences: Sequence[Difference]) -> Difference:
    """The one whose schedule has no drafts, the fewest calls, and then the fewest tokens."""

    def complexity(found: Difference) -> tuple[bool, int, int]:
        tokens = sum(call.tokens + call.drafts for call in found.schedule)
        return any(call.drafts for call in found.schedule), len(found.schedule), tokens

    largest_share = np.max([found.largest_share for found in differences])
    return replace(min(differences, key=complexity), largest_share=largest_share)


def near_the_ends(reach: Spans, n: int) -> Ints:
    """The inputs around the ends of an output's reach, where a cache loses or leaks one."""
    return np.unique(np.add.outer([*reach[0], *reach[-1]], (-1, 0, 1)).clip(0, n - 1))


def lost_or_leaked(i: int, cols: Ints, reach: Spans, moves: Floats, due: Floats) -> list[str]:
    """How a schedule changes output i's reach. `due` is the baseline's moves, in roundings."""
    allowed = holds(reach, cols)
    kinds = {
        "leaked": ("moves", (moves > 0) & ~allowed),
        "lost": ("does not move", (moves == 0) & allowed & (due > CLEAR_MOVE)),
    }
    lines = []
    for kind, (verb, wrong) in kinds.items():
        if wrong.any():
            line = f"{kind}: output {i} {verb} with input {cols[wrong][0]}"
            if wrong.sum() > 1:
                line += f"; in all, {spans_text(runs(np.bincount(cols[wrong]) > 0))}"
            lines.append(line)
    return lines
