"""What holds for a whole stack, and the stacks that can be made from it."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

from .layers import Causal, Layer, Window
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


def with_windows(stack: Sequence[Causal], **fields: int) -> list[Causal]:
    """The stack with these fields, such as w or sinks, set in every window."""
    new: dict[Causal, Causal] = {
        layer: replace(layer, **fields) for layer in set(stack) if isinstance(layer, Window)
    }
    return [new.get(layer, layer) for layer in stack]


def check_context(stack: Sequence[Layer], context: int) -> int:
    """Refuse a context past the stack's limits, and warn of what an answer would leave out."""
    n = whole_number("context", context)
    for layer in dict.fromkeys(stack):
        layer.check_context(n)
        if caveat := layer.caveat():
            warnings.warn(caveat, stacklevel=3)
    return n
