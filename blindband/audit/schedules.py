"""Ways to cut a sequence into calls, and the rule that they all give the same outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product, takewhile
from typing import Any

import numpy as np

from ..core.intervals import Bools, Floats, Ints, runs
from ..describe import counted, spans_text
from .messages import CallFailed
from .precision import FLOAT32, Precision, sizes_of

MOST_CALLS = 256  # after a prefill, unless it is the shortest one
DRAFTS = (1, 2)  # as few as speculative decoding uses, so that a small spare room suffices
SMALL_CALLS = (1, 2, 3, 4)  # tokens; every order of three such calls is tried
RANDOM_SCHEDULES, RANDOM_CALLS = 16, 48  # how many, and the most calls in each
LONG_CONVERSATIONS = 5  # each takes up to a call for every token
TURNS = 4  # in one more, which has equal parts
FEW_TOKENS = 3  # enough to fill a window from one short of it, and to pass it
NEAR_THE_LIMIT = 3  # times the difference that is allowed; right 16-bit models have reached 1.7
CLEAR_MOVE = 16  # times rounding: a move this large cannot vanish by chance


@dataclass(frozen=True)
class Call:
    tokens: int  # the next ones of the sequence
    drafts: int = 0  # wrong tokens after them, which are trimmed once the call is over

    def __str__(self) -> str:
        if not self.drafts:
            return counted(self.tokens, "token")
        drafts = f"{counted(self.drafts, 'draft')} (then trimmed)"
        return f"{counted(self.tokens, 'token')} and {drafts}" if self.tokens else drafts


Schedule = tuple[Call, ...]
Advance = Callable[[int, Call, Any], tuple[Any, Any]]  # (start, call, state) -> (outputs, state)


def schedule_text(schedule: Schedule) -> str:
    groups = [(call, len(list(repeats))) for call, repeats in groupby(schedule)]
    words = [f"{times} calls of {call}" if times > 1 else str(call) for call, times in groups]
    return ", then ".join(words)


def in_pieces(tokens: int, size: int) -> Schedule:
    """That many tokens in calls of this size, and a remainder."""
    return tuple(Call(min(size, tokens - start)) for start in range(0, tokens, size))


def prefill_then(n: int, cuts: list[int], size: int, longest: int) -> list[Schedule]:
    """A prefill up to each cut, then calls of this size. From the first cut, they reach the end."""
    schedules = []
    for cut in cuts:
        rest = n - cut if cut == cuts[0] else min(n - cut, MOST_CALLS * size)
        schedules.append(in_pieces(cut, longest) + in_pieces(rest, size))
    return schedules


def mixed_sizes(n: int, cuts: list[int], longest: int) -> Iterator[Schedule]:
    """Some faults need a certain order of calls, such as 4, 2 and then 1 token."""
    for sizes in product(SMALL_CALLS, repeat=3):
        if max(sizes) <= longest and sum(sizes) <= n:
            yield tuple(map(Call, sizes))
    rng = np.random.default_rng(0)
    for number in range(RANDOM_SCHEDULES):
        start = int(rng.choice([0, *cuts])) if number % 2 else 0  # every other one has a prompt
        steps = np.minimum(rng.geometric(1 / 3, RANDOM_CALLS), longest)  # 3 tokens on average
        ends = np.unique(np.minimum(start + steps.cumsum(), n))
        yield in_pieces(start, longest) + tuple(map(Call, np.diff([start, *ends]).tolist()))


def conversations(n: int, cuts: list[int], longest: int) -> Iterator[Schedule]:
    """A prompt, single tokens, a second turn in one chunk, and more single tokens.

    From each cut, a few tokens are decoded, and the second turn is all but the rest. In the long
    ones, the prompt grows from 2 tokens to half of x while the second turn shrinks likewise, and
    decoding takes what is between. So a window of any size fills during some decoding. The last has
    several turns.
    """

    def conversation(prompt: int, turn: int, after: int) -> Schedule:
        decoded = in_pieces(n - prompt - turn - after, 1)
        return in_pieces(prompt, longest) + decoded + in_pieces(turn, longest) + in_pieces(after, 1)

    for cut in cuts:
        if (turn := n - cut - 2 * FEW_TOKENS) > 1:
            yield conversation(cut, turn, after=FEW_TOKENS)
    sizes = np.geomspace(2, n / 2, LONG_CONVERSATIONS).round().astype(int).tolist()
    for prompt, turn in zip(sizes, reversed(sizes), strict=True):
        if prompt + turn + turn // 2 < n:
            yield conversation(prompt, turn, after=turn // 2)
    if (part := n // (2 * TURNS)) > 1:
        yield (in_pieces(part, longest) + in_pieces(part, 1)) * TURNS


def first_turn(schedule: Schedule) -> Schedule:
    """Its first call and the single tokens after it: all that chunked=False allows."""
    return (schedule[0], *takewhile(lambda call: call.tokens + call.drafts == 1, schedule[1:]))


def with_drafts(n: int, cuts: Iterable[int], longest: int) -> Iterator[Schedule]:
    """Drafts at each cut, then single tokens; and drafts behind every token, as in speculation."""
    for drafts in (count for count in DRAFTS if count <= longest):
        for cut in (cut for cut in cuts if cut + drafts <= n):
            after = in_pieces(min(n - cut, MOST_CALLS), 1)
            yield (*in_pieces(cut, longest), Call(0, drafts), *after)
        if drafts < min(longest, n):
            yield (Call(1, drafts),) * (n - drafts)


def call_by_call(advance: Advance, schedule: Schedule) -> list[Any]:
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


@dataclass(frozen=True)
class Difference:
    schedule: Schedule  # up to the call that gave the first wrong output
    position: int
    amount: float
    size: float  # of the reference's output there
    largest_share: float  # that any output is off by
    part: Any = None  # which of a model's outputs

    @property
    def off(self) -> str:
        if not np.isfinite(self.amount):
            return f"output {self.position} is NaN or infinite"
        share = f"{100 * self.amount / self.size:.3g}% of its size"
        return f"output {self.position} is off by {self.amount:.1e}, or {share}"

    def rounding_lines(self, precision: Precision, atol: float | None) -> list[str]:
        """In 16 bits, right code comes close to the limit, so it may now and then pass it."""
        is_near = atol is None and self.largest_share < NEAR_THE_LIMIT * precision.recut
        if not is_near or precision.eps <= FLOAT32.eps:
            return []
        return [
            f"no output is off by more than {100 * self.largest_share:.3g}%, which in"
            f" {precision.name} may be rounding: try it in float32"
        ]

    def __str__(self) -> str:
        return f"fed {schedule_text(self.schedule)}: {self.off}"


def first_difference(
    schedule: Schedule, pieces: list[Floats], right: Floats, share: float, atol: float | None
) -> Difference | None:
    """The first row that is off by more than atol, or else by that share of its size. Rows that
    only one side has are not compared."""
    outputs = np.concatenate(pieces)[: len(right)]
    # A feature that never changes, such as a barred token's logit of -3e38, sets no row's size.
    sizes = sizes_of(np.where(steady_features(right), 0.0, right))[: len(outputs)]
    right = right[: len(outputs)]
    amounts = np.abs(outputs - right)
    shares = (amounts / np.maximum(sizes[:, None], np.abs(right))).max(axis=1)
    wrong = ~(shares <= share) if atol is None else ~(amounts.max(axis=1) <= atol)
    if not wrong.any():
        return None
    i = int(wrong.argmax())
    calls = int(np.cumsum([len(piece) for piece in pieces]).searchsorted(i + 1)) + 1
    return Difference(schedule[:calls], i, amounts[i].max(), sizes[i], shares.max())


def steady_features(outputs: Floats) -> Bools:
    """Those that are the same in every row; none, if all are."""
    steady = np.asarray((outputs == outputs[0]).all(axis=0))
    return steady & ~steady.all()


def simplest(differences: Sequence[Difference]) -> Difference:
    """The one whose schedule has no drafts, the fewest calls, and then the fewest tokens."""

    def complexity(found: Difference) -> tuple[bool, int, int]:
        tokens = sum(call.tokens + call.drafts for call in found.schedule)
        return any(call.drafts for call in found.schedule), len(found.schedule), tokens

    largest_share = np.max([found.largest_share for found in differences])
    return replace(min(differences, key=complexity), largest_share=largest_share)


def lost_or_leaked(i: int, cols: Ints, allowed: Bools, moves: Floats, due: Floats) -> list[str]:
    """How a schedule changes output i's reach. `due` is the reference's moves, in roundings."""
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
