"""What holds for a whole stack, and the stacks that can be made from it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from .layers import Causal, Full, Layer, Window
from .limits import whole_number


@dataclass(frozen=True)
class Attending:
    """A stack's attention, layer for layer. It is the stack itself, but for two cases.

    A layer that attends beside a state is `ssm` in the stack, and attention in both lists. One that
    reuses keys is `conv(1)` in the stack and in `caching`, and has its mask in `scoring`.
    """

    scoring: list[Causal]
    caching: list[Causal]

    def changed(self, change: Callable[[list[Causal]], list[Causal]]) -> "Attending":
        return Attending(change(self.scoring), change(self.caching))

    def first(self, depth: int) -> "Attending":
        return Attending(self.scoring[:depth], self.caching[:depth])

    def all_full(self) -> "Attending":
        pairs = zip(self.scoring, self.caching, strict=True)
        return Attending([Full()] * len(self.scoring), [Full() if a == b else b for a, b in pairs])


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
    """Refuse a context past the stack's limits."""
    n = whole_number("context", context)
    for layer in dict.fromkeys(stack):
        layer.check_context(n)
    return n
