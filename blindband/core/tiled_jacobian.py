"""The measured route: a small float64 model, and its Jacobian by a hand-written backward pass.

Every layer is y = x + mix(norm(x)). The backward pass carries g, of shape (rows, 16, 16):
g[r, c, d] is the derivative of feature c of the chosen output by feature d at position rows[r].

This is the dense Jacobian of reachable.py, made fast by skipping work. It scores only the keys that
`layer.keys` proposes, filters back only as far as `layer.memory`, and drops a position whose
gradient came out as exactly zero. So its zeros count only because the tests hold it to the dense
one, which skips nothing.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from .intervals import Floats, Ints
from .layers import SSM, TINY, Attention, Conv, Layer

D = 16  # the model's width
TILE, BLOCK = 64, 256  # queries and keys scored at a time
EPS = 1e-6  # under the norm's root, so that a zero input is no 0 / 0
ROPE_BASE = 10_000.0
LOG2_E = np.log2(np.e)
ONES = np.ones((BLOCK, 1))  # a product with these sums a block's rows, faster than sum does


def draw(depth: int, n: int, seed: int) -> tuple[Floats, Floats]:
    """Inputs (n, D) and weights (depth, 3, D, D). More layers or positions extend the same draw."""
    inputs, weights = (np.random.default_rng([seed, stream]) for stream in range(2))
    return inputs.standard_normal((n, D)), weights.standard_normal((depth, 3, D, D)) / D**0.5


def rms(x: Floats) -> Floats:
    squares: Floats = np.einsum("nd,nd->n", x, x)
    return np.sqrt(squares / D + EPS)[:, None]


def norm(x: Floats) -> Floats:
    return x / rms(x)


def norm_backward(x: Floats, du: Floats) -> Floats:
    """dx = (du - u·mean(du·u)) / rms(x), for u = norm(x)."""
    u = norm(x)
    return (du - (du @ u[:, :, None]) * u[:, None] / D) / rms(x)[:, None]


def rotate(x: Floats, positions: Ints, rope: float | None) -> Floats:
    """RoPE: turn each pair of features by its angle. Negated positions give the transpose."""
    if rope is None:
        return x
    turns = np.exp(1j * np.outer(positions / rope, ROPE_BASE ** (-np.arange(0, D, 2) / D)))
    pairs = np.ascontiguousarray(x).view(np.complex128).reshape(len(x), -1, D // 2)
    turned: Floats = (pairs * turns[:, None]).view(np.float64).reshape(x.shape)
    return turned


def pieces(length: int, most: int) -> Iterator[slice]:
    return (slice(start, start + most) for start in range(0, length, most))


def project(u: Floats, weights: Floats, at: Ints, rope: float | None) -> tuple[Floats, ...]:
    """Queries, already divided by √D, keys and values, for the positions `at`."""
    wq, wk, wv = weights
    return rotate(u @ (wq / D**0.5), at, rope), rotate(u @ wk, at, rope), u @ wv


def exp_scores(layer: Attention, q: Floats, k: Floats, rows: Ints, keys: Ints) -> Floats:
    """exp(q·k) where the mask allows and exactly 0.0 elsewhere, of shape (rows, keys)."""
    # The norm bounds the scores, so softmax needs no shift and blocks of keys simply add up.
    e = np.zeros((len(rows), len(keys)))
    np.exp2((q * LOG2_E) @ k.T, out=e, where=layer.allows(rows[:, None], keys))  # quicker than exp
    return e


def attend(
    layer: Attention, q: Floats, k: Floats, v: Floats, rows: Ints, keys: Ints, slots: Ints
) -> tuple[Floats, Floats]:
    """o = softmax(q·k)·v for a tile of queries, and its denominator. k[slots] holds the keys."""
    o, total = np.zeros(q.shape), np.full((len(q), 1), TINY)  # a Mask may allow no key at all
    for block in pieces(len(keys), BLOCK):
        e = exp_scores(layer, q, k.take(slots[block], axis=0), rows, keys[block])
        o += e @ v.take(slots[block], axis=0)
        total += e @ ONES[: e.shape[1]]
    return o / total, total


def attention(layer: Attention, x: Floats, weights: Floats, rope: float | None) -> Floats:
    positions = np.arange(len(x))
    q, k, v = project(norm(x), weights, positions, rope)
    for tile in pieces(len(x), TILE):
        rows = positions[tile]
        keys = layer.keys(rows, len(x))
        q[tile], _ = attend(layer, q[tile], k, v, rows, keys, keys)  # the output replaces q
    return q


def touched(layer: Layer, rows: Ints, n: int) -> Ints:
    """The inputs that the backward pass looks at, for a gradient at these rows."""
    if len(rows) == n:
        return rows
    if not isinstance(layer, Attention):
        j = np.arange(rows[-1] + 1)
        return j[rows[rows.searchsorted(j)] - j < layer.memory]  # an unbroken run before each row
    flags = np.zeros(n, dtype=bool)
    for at in np.split(rows, tile_starts(rows)):
        flags[at] = flags[layer.keys(at, n)] = True
    return np.flatnonzero(flags)


def touched_from(stack: Sequence[Layer], n: int, i: int) -> Iterator[Ints]:
    """The most that it can look at for output i, at each layer's input from the top down."""
    rows = np.array([i])
    for layer in reversed(stack):
        rows = touched(layer, rows, n)
        yield rows


def tile_starts(rows: Ints) -> Ints:
    return np.flatnonzero(np.diff(rows // TILE)) + 1


def attention_backward(
    layer: Attention, x: Floats, weights: Floats, rope: float | None, rows: Ints, g: Floats
) -> tuple[Ints, Floats]:
    """With p = softmax(s): dv = pᵀg, ds = p·(g·v - g·o), dq = ds·k, dk = dsᵀq."""
    cuts, cols = tile_starts(rows), touched(layer, rows, len(x))
    tiles = zip(np.split(rows, cuts), np.split(g, cuts), strict=True)
    q, k, v = project(norm(x[cols]), weights, cols, rope)
    wq, wk, wv = weights
    du = np.zeros((len(cols), D, D))
    for at, go in tiles:
        keys = layer.keys(at, len(x))
        own, slots = cols.searchsorted(at), cols.searchsorted(keys)
        o, total = attend(layer, q[own], k, v, at, keys, slots)
        for block in pieces(len(keys), BLOCK):
            read = slots[block]
            p = exp_scores(layer, q[own], k[read], at, keys[block]) / total  # (queries, keys)
            ds = np.tensordot(go, v[read], (2, 1))  # (queries, D, keys)
            ds -= go @ o[:, :, None]
            ds *= p[:, None]
            dq = rotate(np.tensordot(ds, k[read], 1), -at, rope)  # (queries, D, D)
            dk = rotate(np.tensordot(q[own], ds, (0, 0)).T, -keys[block], rope)  # (keys, D, D)
            dv = np.tensordot(p, go, (0, 0))
            du[own] += dq @ wq.T / D**0.5
            du[read] += np.tensordot(dk, wk.T, 1) + dv @ wv.T
    return cols, du


def linear_backward(
    layer: SSM | Conv, weights: Floats, rows: Ints, g: Floats, n: int
) -> tuple[Ints, Floats]:
    """The transpose of a causal filter is the same filter, run from the end to the start."""
    cols = touched(layer, rows, n)
    dh = np.zeros((len(cols), D, D))
    dh[cols.searchsorted(rows)] = g @ weights[2].T
    return cols, layer.mix(dh[::-1])[::-1]


def forward(layer: Layer, x: Floats, weights: Floats, rope: float | None = None) -> Floats:
    """One layer's output, at every position."""
    if isinstance(layer, Attention):
        return x + attention(layer, x, weights, rope)
    return x + layer.mix(norm(x) @ weights[2])


def backward(
    layer: Layer, x: Floats, weights: Floats, rope: float | None, rows: Ints, g: Floats
) -> tuple[Ints, Floats]:
    """The gradient at a layer's input x, from the gradient at its output."""
    if isinstance(layer, Attention):
        cols, dx = attention_backward(layer, x, weights, rope, rows, g)
    else:
        cols, dx = linear_backward(layer, weights, rows, g, len(x))
    for block in pieces(len(cols), BLOCK):
        dx[block] = norm_backward(x[cols[block]], dx[block])
    for block in pieces(len(rows), BLOCK):
        dx[cols.searchsorted(rows[block])] += g[block]  # the residual path
    live = dx.any(axis=(1, 2))
    return cols[live], dx[live]


def gradients(
    stack: Sequence[Layer], x: Floats, weights: Floats, i: int, rope: float | None = None
) -> Iterator[tuple[Ints, Floats]]:
    """The rows and g of output i at each layer's input, from the top layer down."""
    # Every position goes forward, but only those that the way back can look at are kept.
    needed = list(touched_from(stack, len(x), i))[::-1]  # from the bottom layer up
    kept = []
    for depth, layer in enumerate(stack):
        kept.append(x[needed[depth]])
        x = forward(layer, x, weights[depth], rope)

    rows, g = np.array([i]), np.eye(D)[None]
    for depth in reversed(range(len(stack))):
        x[:] = np.nan  # a look at any other position would show
        x[needed[depth]] = kept.pop()
        rows, g = backward(stack[depth], x, weights[depth], rope, rows, g)
        yield rows, g


def jacobian(
    stack: Sequence[Layer], x: Floats, weights: Floats, i: int, rope: float | None = None
) -> tuple[Ints, Floats]:
    """The positions j where d output[i] / d x[j] is not all zero, and those 16x16 blocks."""
    return deque(gradients(stack, x, weights, i, rope), maxlen=1).pop()


def frobenius(n: int, rows: Ints, g: Floats) -> Floats:
    """The norm of each position's block. Scaled first: the square of 1e-175 would be 0."""
    norms = np.zeros(n)
    for block in pieces(len(rows), BLOCK):
        scale = np.abs(g[block]).max(axis=(1, 2))
        norms[rows[block]] = scale * np.linalg.norm(g[block] / scale[:, None, None], axis=(1, 2))
    return norms
