"""Hold what probing sees against the exact route."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core.arrays import Array
from ..core.intervals import Ints
from ..core.layers import Layer
from ..core.stacks import all_to_all, check_context
from ..describe import counted, stack_text
from ..read.text import StackLike, layers_of
from .blackbox import BlackBox, Function
from .fading import compare
from .inputs import holds_ids, places, positions_to_try
from .length import hidden_layers, refuse_if_too_short
from .messages import behaviour_lines, failure, fault_lines
from .pairs import Found, Reachable, in_parts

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
    caveats = check_reach(box, cols, layers, "f")
    _refuse_if_too_short(box, layers)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)


def check_reach(box: BlackBox, cols: Ints, stack: Sequence[Layer], who: str) -> list[str]:
    """Raises if the reach is wrong. Returns the caveats."""
    title = f"{who} does not have the reach of {stack_text(stack)}"
    reachable = Reachable(stack, box.ids, cols)
    faded = 0
    inputs_suffice = len(cols) == box.n  # to show a window that is too wide
    for part in in_parts(box.n, len(cols)):
        found = compare(box.moves, ATTEMPTS, reachable.part(part), box.rounding, stack)
        if box.atol and found.cut.any() and _is_right_without_atol(found, box, stack):
            found = replace(found, cut=np.zeros_like(found.cut))
        if found.wrong:
            if len(part) < len(cols):
                title += f", in a sample of {len(part):,} of the inputs"
            raise failure([title, *_description(found, box, stack)])
        faded += int(found.faded.sum())
        inputs_suffice |= found.expected.is_blind_to_some_past
    if len(moved := box.moved_by_spoilt_padding()):
        raise failure([title, f"NaN or infinity leaks from padding, e.g. into output {moved[0]}"])
    return _unseen_sizes(box, stack, inputs_suffice) + _unseen_pairs(faded, box)


def _longest_segment(box: BlackBox) -> int:
    return int(places(box.ids).max()) + 1


def _refuse_if_too_short(box: BlackBox, stack: Sequence[Layer]) -> None:
    what = "the longest segment" if box.ids.any() else "x"
    refuse_if_too_short(stack, _longest_segment(box), what, _batch_hint(box))


def _description(found: Found, box: BlackBox, stack: Sequence[Layer]) -> list[str]:
    """What is wrong. If nothing mixes along axis 0, and that may be a batch, it may be no fault."""
    lines = fault_lines(found) + _cause(found, box, stack)
    if box.atol and found.cut.any():
        lines.append(f"a move of atol={box.atol:g} or less counts as none")
    mixes = found.seen[found.expected.rows[:, None] != found.expected.cols].any()
    if not mixes and (hint := _batch_hint(box)):
        if holds_ids(box.x):
            raise ValueError(f"each position moves only itself{hint}")
        _refuse_if_too_short(box, stack)
        lines[-1] += hint
    return lines


def _unseen_sizes(box: BlackBox, stack: Sequence[Layer], inputs_suffice: bool) -> list[str]:
    """A caveat if a layer could be wider than the stack says, and still pass."""
    if hidden := hidden_layers(stack, _longest_segment(box)):
        by = "a full or SSM layer" if all_to_all(stack) else "the rest of the stack"
        return [f"{by} hides {stack_text(hidden)}: check layer by layer"]
    if any(layer.extent for layer in stack) and not inputs_suffice:
        return [
            "no output is blind to the inputs tried, so a window that is too wide would pass:"
            " add an early position, past the sinks"
        ]
    return []


def _unseen_pairs(faded: int, box: BlackBox) -> list[str]:
    """A caveat if some expected moves had faded."""
    if not faded:
        return []
    limit = f"atol={box.atol:g}" if box.atol else "rounding"
    remedy = "lower atol" if box.atol else "use more precision"
    return [
        f"{counted(faded, 'pair')} did not move by more than {limit}, as the moves"
        f" had faded. The far edge is unchecked: check one layer at a time, or {remedy}"
    ]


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
    largest_extra = found.sizes[found.extra].max(initial=0.0)
    largest_in_future = found.sizes[found.extra & found.expected.future].max(initial=0.0)
    is_faint = 0 < largest_extra < _faint(found, box)
    # Rounding knows no direction. Moves that only extend the reach backwards are real.
    goes_both_ways = largest_extra < ROUNDING_SPREAD * largest_in_future
    if is_faint and goes_both_ways:
        atol = ROUNDING_SPREAD * largest_extra
        return [f"moves this small look like rounding: try atol={atol:.0e}"]

    lines = [] if found.faded.any() else behaviour_lines(found, stack)
    if is_faint and len(stack) > 1:
        lines.append("the extra moves are faint, and lie in the past: check one layer at a time")
    return lines
