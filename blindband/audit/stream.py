"""Hold a cache or a state to one rule: however the sequence is cut, the outputs are the same."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..core.arrays import Array, host, like, no_grad
from ..core.exact import support
from ..core.intervals import Floats, Ints, holds
from ..core.layers import Layer
from ..core.limits import whole_number
from ..core.stacks import context_and_position
from ..read.stack import StackLike, layers_of
from ..read.text import stack_text
from .blackbox import BlackBox
from .inputs import Replacer, Values, as_rows, check_atol, sequence_values
from .length import enough_to_pass
from .precision import BFLOAT16, check_repeats, precision_between, sizes_of
from .reach import check_reach
from .schedules import (
    DRAFTS,
    MOST_CALLS,
    Call,
    CallFailed,
    Difference,
    Outputs,
    Schedule,
    in_pieces,
    lost_or_leaked,
    one_line,
    prefill_then,
    run_schedule,
    simplest_difference,
    with_drafts,
)
from .words import failure

Step = Callable[[Any, Any], tuple[Array, Any]]
Trim = Callable[[Any, int], Any]
EVERY_PLACE_UP_TO = 128  # positions. The cost is their square, so a longer x gets a choice.
SPREAD = 16  # places, evenly spread, in that choice
CHUNK_SIZES = (2, 3, 4, 5, 8, 16, 64, 256)


class Stream:
    """A step function, run over a sequence that has its draft tokens stored after its end."""

    def __init__(self, step: Step, trim: Trim | None, x: Array, longest: int | None) -> None:
        if not callable(step) or not (trim is None or callable(trim)):
            raise ValueError("step(chunk, state) and trim(state, count) must be functions")
        values = sequence_values(x)
        if (values == values[0]).all():
            raise ValueError("x is the same at every position, so a lost token could not show")
        self.step = step
        self.trim = trim
        self.template = x if hasattr(x, "dtype") else values
        self.n = len(values)
        self.longest = self.n if longest is None else whole_number("longest", longest)
        self.reference = in_pieces(self.n, self.n if longest is None else 1)
        replace = Replacer(values, np.random.default_rng(0))
        drafts = np.array([replace(token) for token in values[: max(DRAFTS)]], values.dtype)
        self.tokens = np.concatenate([values, drafts])

    def advance(self, tokens: Values, start: int, call: Call, state: Any) -> tuple[Outputs, Any]:
        chunk = tokens[np.r_[start : start + call.tokens, self.n : self.n + call.drafts]]
        given = like(self.template[: len(chunk)], chunk)
        result = _attempt("step", self.step, given, state)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"step must return (outputs, state), not a {type(result).__name__}")
        outputs, state = result
        rows = as_rows(host(outputs), len(chunk), "step, as its outputs,")
        if call.drafts and self.trim:
            trimmed = _attempt("trim", self.trim, state, call.drafts)
            if trimmed is None and state is not None:
                raise ValueError("trim must return the state, even if it changes it in place")
            state = trimmed
        return {"outputs": rows}, state

    def outputs(self, schedule: Schedule, tokens: Values) -> Floats:
        return run_schedule(partial(self.advance, tokens), schedule)["outputs"]

    def schedules(self, cuts: Ints) -> list[Schedule]:
        n, longest, places = self.n, self.longest, cuts.tolist()
        schedules = prefill_then(n, places, 1, longest) + prefill_then(n, places, longest, longest)
        schedules += [in_pieces(n, size, MOST_CALLS) for size in CHUNK_SIZES if size <= longest]
        schedules.append(in_pieces(n, longest))
        if self.trim:
            schedules += with_drafts(n, places, longest)
        return [x for x in schedules if x != self.reference[: len(x)]]


def _attempt(name: str, f: Callable[..., Any], *args: Any) -> Any:
    try:
        return f(*args)
    except Exception as error:
        hint = ". If a call may take only so many tokens, pass longest=" if name == "step" else ""
        raise CallFailed(f"{name} raised {one_line(error)}{hint}") from error


def assert_stream(
    step: Step,
    x: Array,
    stack: StackLike | None = None,
    *,
    trim: Trim | None = None,
    longest: int | None = None,
    atol: float | None = None,
) -> None:
    """Raise an AssertionError that names the simplest schedule that fails, unless x gives the same
    outputs however it is cut into calls of step(chunk, state) -> (outputs, state)."""
    __tracebackhide__ = True
    stream = Stream(step, trim, x, longest)
    if atol is not None:
        check_atol(atol)
    layers = [] if stack is None else layers_of(stack)
    context_and_position(layers, stream.n, -1)
    enough, widest = enough_to_pass(layers)
    if widest and stream.n < enough:
        raise ValueError(
            f"x is too short: {stream.n} positions do not pass {stack_text([widest])}, so nothing"
            f" is evicted. Use {enough} or more"
        )
    with no_grad(x):
        caveats = _check(stream, layers, atol)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)


def _check(stream: Stream, stack: Sequence[Layer], atol: float | None) -> list[str]:
    """Raises if a schedule differs. Returns what could not be checked."""
    __tracebackhide__ = True
    right = stream.outputs(stream.reference, stream.tokens)
    if not np.isfinite(right).all():
        raise ValueError("step returned NaN or infinity for x as it is")
    precision = precision_between(stream.template, right)
    tolerances = precision.recut * sizes_of(right) if atol is None else np.full(stream.n, atol)
    again = stream.outputs(stream.reference, stream.tokens)
    advice = "Turn off dropout, and keep all that changes in the state, which starts as None"
    check_repeats("step", right, again, tolerances.min(), advice)

    caveats, places = [], places_to_try(stream.n, stack)
    if stack:
        x = like(stream.template, stream.tokens[: stream.n])
        box = BlackBox(lambda x: stream.outputs(stream.reference, host(x)), x, atol or 0.0)
        caveats = check_reach(box, places, stack, f"step, fed {_reference_text(stream)},")
    schedules = stream.schedules(places[1:])
    if not schedules:
        caveats.append("with longest=1 and no trim there is one way to cut x, so none was compared")

    advance = partial(stream.advance, stream.tokens)
    found = simplest_difference(advance, schedules, {"outputs": right}, {"outputs": tolerances})
    if not found:
        return caveats
    lines = [f"step gives other outputs than when x is fed {_reference_text(stream)}", str(found)]
    if stack and np.isfinite(found.amount):
        lines += _cause(stream, stack, found, atol or 0.0, precision.eps)
    if found.amount < BFLOAT16.eps * found.size:
        lines.append("if a part of step has less precision than its outputs, set atol=")
    raise failure(lines)


def _reference_text(stream: Stream) -> str:
    return "in one call" if len(stream.reference) == 1 else "a token at a time"


def places_to_try(n: int, stack: Sequence[Layer]) -> Ints:
    """Every position; or for a long x, those where caches tend to turn over, and a spread."""
    if n <= EVERY_PLACE_UP_TO:
        return np.arange(n)
    marks = [0, n - 2, *2 ** np.arange(n.bit_length())]
    for layer in set(stack):
        extent = layer.extent or 0
        marks += [layer.sinks, extent, layer.sinks + extent]
    places = np.union1d(np.add.outer(marks, (-1, 0, 1)), np.linspace(0, n - 1, SPREAD, dtype=int))
    return places[(places >= 0) & (places < n)]


def _cause(
    stream: Stream, stack: Sequence[Layer], found: Difference, atol: float, eps: float
) -> list[str]:
    """Which inputs the first wrong output has lost or gained under that schedule."""
    n, i = stream.n, found.position
    reach = support(stack, n, i)
    edges = np.add.outer([*reach[0], *reach[-1]], (-1, 0, 1))
    cols = np.union1d(places_to_try(n, stack), edges.clip(0, n - 1))
    drafts = np.arange(n, len(stream.tokens))

    def moves(schedule: Schedule, changed: Ints) -> Floats:
        box = BlackBox(lambda x: stream.outputs(schedule, x)[[i]], stream.tokens, atol, None, True)
        return box.moves(0, changed)[0]

    due = moves(stream.reference, cols) / (eps * found.size)
    lines = lost_or_leaked(i, cols, holds(reach, cols), moves(found.schedule, cols), due)
    if moves(found.schedule, drafts).any():
        lines.insert(0, f"leaked: output {i} moves with a draft that was trimmed")
    return lines or [f"the reach of output {i} is right, so a value is wrong, such as a position"]
