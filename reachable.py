"""Which inputs can reach the last output, through L layers of streaming attention?

The first S tokens (the sinks) and the latest (w-1)L + 1. On the band between them the Jacobian is
exactly zero: every token reads the sinks, but a sink reads nothing after it, so it relays nothing.

A layer maps x, of shape (n, D), to its output and its backward pass. Every gradient has shape
(D, n, D): g[c, j, d] is the derivative of feature c of the last output by feature d at position j.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

N, W, SINKS = 256, 8, 4  # the context, the window (the token itself included) and the sinks
D = 16  # the model's width

Array = np.ndarray
Pass = tuple[Array, Callable[[Array], Array]]  # an output, and its gradient -> the input's
Layer = Callable[[Array, Array], Pass]  # takes the input, and the weights of Q, K and V


def streaming_mask(n: int, w: int, sinks: int) -> Array:
    """mask[i, j]: query i may read key j."""
    i, j = np.indices((n, n), sparse=True)
    return np.asarray((j <= i) & ((i - j < w) | (j < sinks)))


def rms_norm(x: Array) -> Pass:
    # u = x / r, with r = √mean(x²)
    r = np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    u = x / r

    def backward(du: Array) -> Array:
        # dx = (du - u·mean(du·u)) / r
        return np.asarray((du - u * (du * u).mean(-1, keepdims=True)) / r)

    return u, backward


def softmax(s: Array, mask: Array) -> Pass:
    # p = exp(s) / Σ exp(s), over the keys that the mask allows. The norm keeps exp(s) in range.
    e = np.where(mask, np.exp(s), 0.0)
    p = e / (e.sum(-1, keepdims=True) + 1e-300)  # a row that allows no key is all zero

    def backward(dp: Array) -> Array:
        # ds = p·(dp - Σ p·dp)
        return np.asarray(p * (dp - np.einsum("ij,...ij->...i", p, dp)[..., None]))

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
            return np.asarray(dy + norm_backward(dq @ wq.T + dk @ wk.T + dv @ wv.T))

        return x + p @ v, backward

    return layer


def influence(stack: Sequence[Layer], n: int, seed: int = 0) -> Array:
    """For each input position, the norm of its D x D block of the last output's Jacobian."""
    x = np.random.default_rng([seed, 0]).standard_normal((n, D))
    weights = np.random.default_rng([seed, 1]).standard_normal((len(stack), 3, D, D)) / D**0.5
    backwards = []
    for layer, own in zip(stack, weights, strict=True):
        x, backward = layer(x, own)
        backwards.append(backward)
    g = np.zeros((D, n, D))
    g[:, -1] = np.eye(D)  # the last output by itself
    for backward in reversed(backwards):
        g = backward(g)
    return np.asarray(np.hypot.reduce(g, axis=(0, 2)))  # squaring would turn 1e-175 into a false 0


def formula(n: int, w: int, sinks: int, depth: int) -> Array:
    """Whether each input lies in [0, S-1] or [i - (w-1)L, i], for the last output i."""
    i, j = n - 1, np.arange(n)
    return (j < sinks) | (j >= i - (w - 1) * depth)


def intervals(flags: Array) -> str:
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
    return " ".join(f"[{start}, {stop - 1}]" for start, stop in edges) or "nothing"


def report(lines: list[str], faults: list[str]) -> int:
    """Print the results. The exit status is 1 for a disagreement, and for nothing else."""
    try:
        print("\n".join(lines), flush=True)
        for fault in faults:
            print("measurement and formula disagree:", fault, file=sys.stderr)
    except OSError as error:  # a full disk, say
        with suppress(OSError):
            print("error:", error, file=sys.stderr)
        sys.stdout = sys.stderr = None  # or Python would try them again at exit
        return 2
    return 1 if faults else 0


def main(argv: Sequence[str] = sys.argv[1:]) -> int:
    if argv:  # flags are for the package, which answers for any stack
        from blindband.cli import reachable

        return reachable.main(argv)

    lines = [
        f"Which of {N} inputs reach the last output? Each attention layer reads the first {SINKS}",
        f"tokens (the sinks) and the latest {W}. An input's influence is the norm of the output's",
        "Jacobian by that input, with random weights. The band is what the formula leaves out.",
        "",
        f"{'':8}{'inputs that reach it':40}{'largest influence':19}the sinks' share",
        f"{'layers':8}{'by the formula':20}{'measured':20}{'in the band':19}of all influence",
    ]
    pictures, faults = ["", f"Inputs 0 to {N - 1}: # has influence, . has exactly none."], []
    for depth in (2, 4, 8, 12):
        values = influence([attention(streaming_mask(N, W, SINKS))] * depth, N)
        predicted, measured = formula(N, W, SINKS, depth), values != 0.0
        largest, share = values[~predicted].max(initial=0.0), values[:SINKS].sum() / values.sum()
        both = f"{intervals(predicted):19} {intervals(measured):19}"
        lines.append(f"{depth:<8}{both} {largest:<19.2e}{share:.0%}")
        cells = ["#" if cell.any() else "." for cell in np.array_split(measured, min(N, 64))]
        pictures.append(f"{depth:<8}{''.join(cells)}")
        if (wrong := predicted != measured).any():
            faults.append(f"with {depth} layers, on inputs {intervals(wrong)}")
    return report(lines + pictures, faults)


if __name__ == "__main__":
    sys.exit(main())
