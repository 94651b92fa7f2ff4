"""What holds for a whole stack, and the stacks that can be made from it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .layers import Causal, Chunk, Full, Layer, Window
from .limits import whole_number


def sinks(stack: Iterable[Layer]) -> int:
    return max((layer.sinks for layer in stack), default=0)


def dilated(stack: Iterable[Layer]) -> bool:
    return any(layer.dilation > 1 for layer in stack)


def scattered(stack: Iterable[Layer]) -> bool:
    """Whether strides or dilations can break the support into many intervals."""
    return any(layer.stride or layer.dilation > 1 for layer in stack)


def all_to_all(stack: Iterable[Layer]) -> bool:
    """Whether some layer reads the whole past by itself."""
    return any(layer.reads_all for layer in stack)


def _with_windows(stack: Sequence[Causal], **fields: int) -> list[Causal]:
    new: dict[Causal, Causal] = {
        layer: replace(layer, **fields) for layer in set(stack) if isinstance(layer, Window)
    }
    return [new.get(layer, layer) for layer in stack]


def resized(stack: Sequence[Causal], w: int) -> list[Causal]:
    """The stack with w keys in every window."""
    return _with_windows(stack, w=w)


def with_sinks(stack: Sequence[Causal], count: int) -> list[Causal]:
    return _with_windows(stack, sinks=count)


def windowed(stack: Sequence[Causal], w: int) -> list[Causal]:
    """The stack with every attention layer made a window of w."""
    return resized([Window(w) if isinstance(x, Full | Chunk) else x for x in stack], w)


def context_and_position(stack: Sequence[Layer], context: int, position: int) -> tuple[int, int]:
    """The two, held to the stack's limits, with the position counted from 0."""
    n, layers = whole_number("context", context), dict.fromkeys(stack)
    for layer in layers:
        layer.check_context(n)
    i = whole_number("position", position, -n, n - 1) % n
    for layer in layers:
        if caveat := layer.caveat():
            warnings.warn(caveat, stacklevel=3)
    return n, i
