"""A stack as a caller gives it, into a list of layers."""

from collections.abc import Iterable

from ..core.layers import Layer
from ..core.limits import MAX_DEPTH, whole_number
from .text import parse

StackLike = Iterable[Layer] | Layer | str


def layers_of(stack: StackLike) -> list[Layer]:
    """Takes a list of layers, one layer, or stack text."""
    if isinstance(stack, str):
        return list(parse(stack))
    layers = list(stack) if isinstance(stack, Iterable) else [stack]
    whole_number("the number of layers", len(layers), most=MAX_DEPTH)
    for layer in layers:
        if not isinstance(layer, Layer):
            raise ValueError(f"a stack holds layers, such as Full(), not {layer!r:.60}")
    return layers
