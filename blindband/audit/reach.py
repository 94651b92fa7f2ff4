"""Hold what probing sees against the exact route."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core.arrays import Array
from ..core.intervals import Ints
from ..core.layers import Full, Layer
from ..core.stacks import all_to_all, check_context
from ..describe import counted, stack_text
from ..read.text import StackLike, layers_of
from .blackbox import BlackBox, Function
from .fading import compare
from .inputs import holds_ids, places, positions_to_try
from .length import hidden_layers
from .messages import behaviour_lines, failure, fault_lines
from .pairs import Found, expected_pairs

__tracebackhide__ = True  # pytest shows the caller's line, not ours

ATTEMPTS = 4  # inputs tried before a pair is called missing
# Extra moves are faint if they are under both of these.
FAINT_IN_ROUNDINGS = 100
FAINT_SHARE = 1e-3  # of the largest move
ROUNDING_SPREAD = 10  # rounding in the past may be this many times what it is in the future


def assert_reach(
    f: Function,
    x: Array,
    stack: StackLike,
    atol: float = 0.0,
    inputs: Iterable[int] | None = None,
    *,
    segments: Array = None,
) -> None:
    """Raise an AssertionError that names the fault, unless f reads exactly what the stack does."""
    box = BlackBox(f, x, atol, segments=segments)
    cols = positions_to_try(inputs, box.n, outputs=box.n)
    layers = layers_of(stack)
    check_context(layers, box.n)
    for caveat in check_reach(box, cols, layers, "f"):
        warnings.warn(caveat, stacklevel=2)


def check_reach(
    box: BlackBox, cols: Ints, stack: Sequence[Layer], who: str, if_too_far: str = ""
) -> list[str]:
    """Raises if the reach is wrong, with that advice if it is too far. Returns the caveats."""
    what = "the longest segment" if box.ids.any() else "x"
    batch_hint = _batch_hint(box)
    hidden = hidden_layers(stack, int(places(box.ids).max()) + 1, what, batch_hint)
    expected = expected_pairs(stack, box.ids, cols)
    found = compare(box.moves, ATTEMPTS, expected, box.rounding, stack)
    if box.atol and found.cut.any() and _is_right_without_atol(found, box, stack):
        found = replace(found, cut=np.zeros_like(found.cut))
    if found.wrong:
        lines = [f"{who} does not have the reach of {stack_text(stack)}", *fault_lines(found)]
        lines += _cause(found, box, stack)
        if box.atol and found.cut.any():
            lines.append(f"a move of atol={box.atol:g} or less counts as none")
        if if_too_far and (found.extra & ~expected.future).any():
            lines.append(if_too_far)
        if batch_hint and not found.seen[expected.rows[:, None] != cols].any():
            if holds_ids(box.x):
                raise ValueError(f"each position moves only itself{batch_hint}")
            lines[-1] += batch_hint
        raise failure(lines)

    caveats = []
    if hidden:
        by = "a full or SSM layer" if all_to_all(stack) else "the rest of the stack"
        caveats.append(f"{by} hides {stack_text(hidden)}: check layer by layer")
    elif any(layer.extent for layer in stack) and len(cols) < box.n:
        causal = expected_pairs([Full()], box.ids, cols)
        if expected.pairs[causal.pairs].all():
            caveats.append(
                "no output is blind to the inputs tried, so a window that is too wide would pass:"
                " add an early position, past the sinks"
            )
    if found.faded.any():
        limit = f"atol={box.atol:g}" if box.atol else "rounding"
        remedy = "lower atol" if box.atol else "use more precision"
        caveats.append(
            f"{counted(found.faded.sum(), 'pair')} did not move by more than {limit}, as the moves"
            f" had faded. The far edge is unchecked: check one layer at a time, or {remedy}"
        )
    return caveats


def _batch_hint(box: BlackBox) -> str:
    """One sequence is (n,) token ids or (n, features) floats. One more axis may be a batch."""
    if box.x.ndim <= (1 if holds_ids(box.x) else 2):
        return ""
    return f"; x has shape {box.x.shape}, so axis 0 may be a batch. It must be the positions"


def _faint(found: Found, box: BlackBox) -> float:
    """A move that is smaller than this looks like rounding."""
    return float(min(FAINT_IN_ROUNDINGS * box.rounding.max(), FAINT_SHARE * found.sizes.max()))


def _is_right_without_atol(found: Found, box: BlackBox, stack: Sequence[Layer]) -> bool:
    """Whether all that atol hid is moves that should be there, and too large for rounding."""
    box = BlackBox(box.f, box.given, 0.0, segments=box.ids)
    try:
        again = compare(box.moves, ATTEMPTS, found.expected, box.rounding, stack)
    except ValueError:  # f is repeatable only to within atol
        return False
    return not again.wrong and again.sizes[found.cut].max() > _faint(again, box)


def _cause(found: Found, box: BlackBox, stack: Sequence[Layer]) -> list[str]:
    """Rounding, if it is that; else what the black box behaves as, if that can be told."""
    extra = found.sizes[found.extra].max(initial=0.0)
    faint = _faint(found, box)
    # Rounding knows no direction. Moves that only extend the reach backwards are real.
    in_future = found.sizes[found.extra & found.expected.future].max(initial=0.0)
    if 0 < extra < min(faint, ROUNDING_SPREAD * in_future):
        return [f"moves this small look like rounding: try atol={ROUNDING_SPREAD * extra:.0e}"]
    lines = [] if found.faded.any() else behaviour_lines(found, stack)
    if 0 < extra < faint and len(stack) > 1:
        lines.append("the extra moves are faint, but they are real: check one layer at a time")
    return lines
