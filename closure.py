"""One global or linear-SSM layer closes the band that streaming attention leaves.

A window's reach is fixed while the context grows. Either of these layers reads the whole past, at
any length, which is why hybrid stacks put them between their windows.
"""

import sys
from collections.abc import Sequence

import numpy as np

from reachable import (
    SINKS,
    Array,
    Layer,
    N,
    Pass,
    W,
    attention,
    formula,
    influence,
    intervals,
    rms_norm,
    run_package,
    streaming_stack,
    verdict,
)

# Edit anything, and run with no flag. A flag hands over to the package, which sees no edit here.
DEPTH = 8  # the streaming layers below
A, B = 0.9, 1.0  # the SSM's decay and input gain
FLOOR = 1e-290  # float64 ends near 1e-308, and the layers below can shrink a path by the rest


def scan(v: Array, a: float, b: float = 1.0) -> Array:
    """h[i] = a·h[i-1] + b·v[i], along the positions of v, of shape (..., n, features)."""
    h = b * v
    for i in range(1, h.shape[-2]):
        h[..., i, :] += a * h[..., i - 1, :]
    return h


def ssm(a: float, b: float = 1.0) -> Layer:
    """A linear state-space model (SSM) as a layer, with a residual path."""

    def layer(x: Array, weights: Array) -> Pass:
        # y = x + scan(v), where v is a projection of norm(x)
        wv = weights[2]
        u, norm_backward = rms_norm(x)

        def backward(dy: Array) -> Array:
            # dv[j] = a·dv[j+1] + b·dy[j]: the same scan, from the last position to the first
            dv = np.flip(scan(np.flip(dy, -2), a, b), -2)
            return dy + norm_backward(dv @ wv.T)

        return x + scan(u @ wv, a, b), backward

    return layer


def show_band(band: Array, by_top: dict[str, Array]) -> None:
    print(f"{DEPTH} attention layers read the first {SINKS} tokens and the latest {W}. The last of")
    print(f"{N} outputs cannot see a band of inputs, {intervals(band)}. Their influence, the norm")
    print("of the output's Jacobian by each, with random weights and one more layer on top:\n")
    print(f"{'top layer':26}{'least':>10}{'largest':>10}")
    for name, values in by_top.items():
        print(f"{name:26}{values[band].min():10.2e}{values[band].max():10.2e}")


def show_decay(band: Array, scanned: Array, kernel: Array) -> None:
    shown = np.quantile(np.flatnonzero(band), [1, 0.5, 0]).astype(int)  # near, middle and far
    print("\nThe bare SSM, h[i] = a*h[i-1] + b*x[i], reaches every j, but ever more faintly:")
    print(f"{'distance i - j':26}", *(f"{N - 1 - j:9}" for j in shown))
    print(f"{'h[i] for a 1 at j':26}", *(f"{scanned[j]:9.2e}" for j in shown))
    print(f"{f'b*a^(i-j), with b = {B:g}':26}", *(f"{kernel[j]:9.2e}" for j in shown))


def main(argv: Sequence[str] = sys.argv[1:]) -> int:
    if argv:
        return run_package("closure", argv)

    band = ~formula(N, W, SINKS, DEPTH)
    if not band.any():
        print(f"All {N} inputs reach the last output: no band to close.")
        return 0

    below = streaming_stack(DEPTH)
    plain = influence(below, N)
    with_global = influence([*below, attention(np.tri(N, dtype=bool))], N)
    with_ssm = influence([*below, ssm(A, B)], N)

    kernel = B * A ** (N - 1 - np.arange(N))  # the bare SSM's weight on each input, in closed form
    scanned = scan(np.eye(N), A, B)[-1]  # and by the scan: a 1 at position j, for every j at once
    underflow = (with_ssm == 0.0) & (np.abs(kernel) < FLOOR) & (A * B != 0)

    by_top = {"none": plain, "global attention": with_global, f"linear SSM, a = {A}": with_ssm}
    show_band(band, by_top)
    if underflow.any():
        print(f"The SSM's zero on {intervals(underflow)} is underflow: too faint for float64.")
    show_decay(band, scanned, kernel)

    everything = np.ones(N, dtype=bool)
    return verdict(
        {
            "no top layer": (~band, plain != 0.0),
            "global attention on top": (everything, with_global != 0.0),
            "the SSM on top": (everything, (with_ssm != 0.0) | underflow),
            "the bare SSM": (everything, np.isclose(scanned, kernel, rtol=1e-9, atol=FLOOR)),
        }
    )


if __name__ == "__main__":
    sys.exit(main())
