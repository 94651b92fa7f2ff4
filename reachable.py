"""Which inputs can reach the last output, through L layers of streaming attention?

The first S tokens (the sinks) and the latest (w-1)L + 1. On the band between them the Jacobian is
exactly zero: every token reads the sinks, but a sink reads nothing after it, so it relays nothing.

A layer maps x, of shape (n, D), to its output and its backward pass. Every gradient has shape
(D, n, D): g[c, j, d] is the derivative of feature c of one output by feature d at position j.
"""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module

import numpy as np

# Edit anything, and run with no flag. A flag hands over to the package, which sees no edit here.
# An edit to a forward pass needs the same in its backward pass; test_blindband.py checks that.
N, W, SINKS = 256, 8, 4  # the context, the window (the token itself included) and the sinks
D = 16  # the model's width
DEPTHS = (2, 4, 8, 12)
INTRO = f"""\
Which of {N} inputs reach the last output? Each attention layer reads the first {SINKS}
tokens (the sinks) and the latest {W}. An input's influence is the norm of the output's
Jacobian by that input, with random weights. The band is what the formula leaves out.
The sinks' share is their part of all the influence: large, as every token reads them.
"""
ROW = "{:<7} {:19} {:19} {:18} {}"

Array = np.ndarray
Pass = tuple[Array, Callable[[Array], Array]]  # an output, and its gradient -> the input's
Layer = Callable[[Array, Array], Pass]  # takes the input, and the weights of Q, K and V


def streaming_mask(n: int, w: int, sinks: int) -> Array:
    """mask[i, j]: query i may read key j."""
    i, j = np.indices((n, n), sparse=True)
    return (j <= i) & ((i - j < w) | (j < sinks))


def formula(n: int, w: int, sinks: int, depth: int) -> Array:
    """Whether each input lies in [0, S-1] or [i - (w-1)L, i], for the last output i."""
    i, j = n - 1, np.arange(n)
    return (j < sinks) | (j >= i - (w - 1) * depth)


def rms_norm(x: Array) -> Pass:
    # u = x / r, with r = √mean(x²)
    r = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    u = x / r

    def backward(du: Array) -> Array:
        # dx = (du - u·mean(du·u)) / r
        return (du - u * (du * u).mean(-1, keepdims=True)) / r

    return u, backward


def softmax(s: Array, mask: Array) -> Pass:
    # p = exp(s) / Σ exp(s), over the keys that the mask allows. The norm keeps exp(s) in range.
    e = np.where(mask, np.exp(s), 0.0)
    p = e / (e.sum(-1, keepdims=True) + 1e-300)  # a row that allows no key is all zero

    def backward(dp: Array) -> Array:
        # ds = p·(dp - Σ p·dp)
        return p * (dp - np.einsum("ij,...ij->...i", p, dp)[..., None])

    return p, backward


def attention(mask: Array) -> Layer:
    """One head, with a residual path. Every query meets every key, and the mask alone decides."""

    def layer(x: Array, weights: Array) -> Pass:
        # y = x + softmax(q kᵀ / √D) v, where q, k and v are projections of norm(x)
        wq, wk, wv = weights
        u, norm_backward = rms_norm(x)
        q, k, v = u @ wq, u @ wk, u @ wv
        p, softmax_backward = softmax(q @ k.T / D**0.5, mask)  # (n, n)

        def backward(dy: Array) -> Array:
            # dp = dy vᵀ, dq = ds k / √D, dk = dsᵀ q / √D, dv = pᵀ dy
            ds = softmax_backward(dy @ v.T)  # (D, n, n)
            dq, dk, dv = ds @ k / D**0.5, ds.swapaxes(-1, -2) @ q / D**0.5, p.T @ dy
            return dy + norm_backward(dq @ wq.T + dk @ wk.T + dv @ wv.T)

        return x + p @ v, backward

    return layer


def jacobian(stack: Sequence[Layer], x: Array, weights: Array, i: int = -1) -> Array:
    """The gradient of output i by all of x, with weights of shape (layers, 3, D, D)."""
    backwards = []
    for layer, own in zip(stack, weights, strict=True):
        x, backward = layer(x, own)
        backwards.append(backward)
    g = np.zeros((D, len(x), D))
    g[:, i] = np.eye(D)  # output i by itself
    for backward in reversed(backwards):
        g = backward(g)
    return g


def influence(stack: Sequence[Layer], n: int, seed: int = 0) -> Array:
    """For a random x and weights, the norm of each input's block of the last output's Jacobian."""
    x = np.random.default_rng([seed, 0]).standard_normal((n, D))
    weights = np.random.default_rng([seed, 1]).standard_normal((len(stack), 3, D, D)) / D**0.5
    g = jacobian(stack, x, weights)
    return np.hypot.reduce(g, axis=(0, 2))  # squaring would turn 1e-175 into a false 0


def streaming_stack(depth: int) -> list[Layer]:
    return [attention(streaming_mask(N, W, SINKS))] * depth


def intervals(flags: Array) -> str:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return " ".join(f"[{start}, {stop - 1}]" for start, stop in edges) or "nothing"


def picture(flags: Array) -> str:
    cells = np.array_split(flags, min(len(flags), 64))
    return "".join("#" if cell.all() else "/" if cell.any() else "." for cell in cells)


def verdict(cases: dict[str, tuple[Array, Array]]) -> int:
    """The exit status: 1 if, in any case, what was predicted is not what was measured."""
    status = 0
    for case, (predicted, measured) in cases.items():
        if (wrong := predicted != measured).any():
            print(f"{case}: the formula does not hold on {intervals(wrong)}", file=sys.stderr)
            status = 1
    return status


def run_package(command: str, flags: Sequence[str]) -> int:
    """Flags are for the blindband package, which answers for any stack."""
    try:
        module = import_module(f"blindband.cli.{command}")
    except ImportError:
        print("flags need the blindband package; without it, run with none", file=sys.stderr)
        return 2
    return module.main(flags)


def main(argv: Sequence[str] = sys.argv[1:]) -> int:
    if argv:
        return run_package("reachable", argv)

    rows, pictures, cases = [], [], {}
    for depth in DEPTHS:
        predicted = formula(N, W, SINKS, depth)
        values = influence(streaming_stack(depth), N)
        measured = values != 0.0
        in_band = values[~predicted].max(initial=0.0)
        share = values[:SINKS].sum() / values.sum()
        both = intervals(predicted), intervals(measured)
        rows.append(ROW.format(depth, *both, f"{in_band:.2e}", f"{share:.0%}"))
        pictures.append(f"{depth:<8}{picture(measured)}")
        cases[f"{depth} layers"] = predicted, measured

    print(INTRO)
    print(f"{'':8}{'inputs that reach it':40}largest influence  the sinks' share")
    print(ROW.format("layers", "by the formula", "measured", "in the band", "of all influence"))
    print(*rows, sep="\n")
    print(f"\nInputs 0 to {N - 1}, a few to a mark: # all have influence, / some, . exactly none.")
    print(*pictures, sep="\n")
    return verdict(cases)


if __name__ == "__main__":
    sys.exit(main())
