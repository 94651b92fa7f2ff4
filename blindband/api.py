"""What a caller can ask of a stack. Arguments are checked here, and core/ answers."""

from .core import cost, exact, lifetime, measure, tiled_jacobian
from .core.intervals import Floats
from .core.layers import Mask
from .core.limits import position_in
from .core.stacks import check_context
from .read.text import StackLike, layers_of


def reach(stack: StackLike, context: int, position: int = -1) -> list[tuple[int, int]]:
    """The inputs that can reach the output at `position`, as inclusive (lo, hi) intervals."""
    layers = layers_of(stack)
    n = check_context(layers, context)
    return [(lo, hi) for lo, hi in exact.support(layers, n, position_in(n, position)).tolist()]


def influence(
    stack: StackLike, context: int, position: int = -1, *, seed: int = 0, rope: float | None = None
) -> Floats:
    """For each input position, the Frobenius norm of its Jacobian block at output `position`."""
    layers = layers_of(stack)
    n = check_context(layers, context)
    i = position_in(n, position)
    cost.check_size(layers, n, i)
    measure.check_options(seed, rope)
    x, weights = tiled_jacobian.draw(len(layers), n, seed)
    return tiled_jacobian.frobenius(n, *tiled_jacobian.jacobian(layers, x, weights, i, rope))


def lost_at(stack: StackLike, token: int) -> int | None:
    """The first output position that is blind to this token, or None if there is none.

    Under a dilation, later outputs may reach the token again. Otherwise it is lost for good.
    """
    layers = layers_of(stack)
    causal = [layer for layer in layers if not isinstance(layer, Mask)]
    if len(causal) < len(layers):
        raise ValueError("lost_at cannot follow a Mask past any context; use reach")
    return lifetime.lost_at(causal, token)
