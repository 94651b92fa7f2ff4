"""Whether a sequence is long enough to tell a stack from a wider one."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ..core.exact import support
from ..core.layers import Layer, Mask, Window
from ..core.limits import MAX_CONTEXT, MAX_SCATTERED
from ..core.plan import least
from ..core.stacks import all_to_all, scattered, sinks
from ..describe import stack_text


def _size_shows(stack: Sequence[Layer], layer: Layer, n: int) -> bool:
    """Whether the last of n outputs would read more if this layer had no bound."""
    unbounded = Window(MAX_CONTEXT, layer.sinks, layer.stride, layer.dilation)
    wider = [unbounded if other == layer else other for other in stack]
    return not np.array_equal(support(stack, n, n - 1), support(wider, n, n - 1))


def hidden_layers(stack: Sequence[Layer], n: int) -> list[Layer]:
    """The layers whose size does not show in n positions."""
    bounded = [layer for layer in dict.fromkeys(stack) if layer.extent]
    return [layer for layer in bounded if not _size_shows(stack, layer, n)]


def refuse_if_too_short(stack: Sequence[Layer], n: int, what: str, hint: str = "") -> None:
    """Refuse a length at which a layer is hidden that a greater length would show.

    A short sequence can still show a fault, so this comes after the checks.
    """
    hidden = hidden_layers(stack, n)
    if not hidden or all_to_all(stack) or any(isinstance(layer, Mask) for layer in stack):
        return

    # Past every window, sink and stride together, a longer sequence shows nothing new.
    far = sum(layer.extent or 0 for layer in stack) + sinks(stack)
    far += sum(layer.sinks + layer.dilation + (layer.stride or 0) for layer in hidden)
    far = min(2 * far, MAX_SCATTERED if scattered(stack) else MAX_CONTEXT)

    def shows_with(layer: Layer, more: int) -> bool:
        return _size_shows(stack, layer, n + more)

    if more := max(least(partial(shows_with, layer), far) or 0 for layer in hidden):
        raise ValueError(
            f"{what} is too short: in {n} positions, {stack_text(stack)} cannot be told from a"
            f" wider stack. Use {n + more} or more{hint}"
        )


def refuse_if_nothing_is_evicted(stack: Sequence[Layer], n: int, what: str) -> None:
    """A cache holds each layer's keys apart, so each layer must show its size alone."""
    for layer in sorted(set(stack), key=lambda x: x.extent or 0, reverse=True):
        refuse_if_too_short([layer], n, what)
