"""One global or linear-SSM layer closes the band that streaming attention leaves.

A window's reach is fixed while the context grows. Either of these layers reads the whole past, at
any length, which is why hybrid stacks put them between their windows.
"""

import sys
from collections.abc import Sequence

import numpy as np

import reachable
from reachable import SINKS, Array, Layer, N, Pass, W, attention, influence, intervals, rms_norm

DEPTH, A, B = 8, 0.9, 1.0  # the streaming layers below; the SSM's decay and input gain


def scan(v: Array, a: float) -> Array:
    """h[i] = a·h[i-1] + b·v[i], along the positions of v, of shape (..., n, features)."""
    h: Array = B * v
    for i in range(1, h.shape[-2]):
        h[..., i, :] += a * h[..., i - 1, :]
    return h


def ssm(a: float) -> Layer:
    """A linear state-space layer with decay a, and a residual path."""

    def layer(x: Array, weights: Array) -> Pass:
        # y = x + scan(v), where v is a projection of norm(x)
        wv = weights[2]
        u, norm_backward = rms_norm(x)

        def backward(dy: Array) -> Array:
            # dv[j] = a·dv[j+1] + b·dy[j]: the same scan, from the last position to the first
            dv = np.flip(scan(np.flip(dy, -2), a), -2)
            return np.asarray(dy + norm_backward(dv @ wv.T))

        return x + scan(u @ wv, a), backward

    return layer


def main(argv: Sequence[str] = sys.argv[1:]) -> int:
    if argv:  # flags are for the package, which answers for any stack
        from blindband.cli import closure

        return closure.main(argv)

    stack = [attention(reachable.streaming_mask(N, W, SINKS))] * DEPTH
    band = ~reachable.formula(N, W, SINKS, DEPTH)
    if not band.any():
        return reachable.report([f"All {N} inputs reach the last output: no band to close."], [])
    lines = [
        f"{DEPTH} attention layers read the first {SINKS} tokens and the latest {W}. The last of "
        f"{N} outputs\ncannot see a band of inputs, {intervals(band)}. Their influence, the norm "
        "of the output's\nJacobian by each, with random weights and one more layer on top:\n",
        f"{'top layer':26}{'least':>10}{'largest':>10}",
    ]
    causal, faults = np.tri(N, dtype=bool), []
    tops = {"none": [], "global attention": [attention(causal)], f"linear SSM, a = {A}": [ssm(A)]}
    for name, top in tops.items():
        values = influence(stack + top, N)
        lines.append(f"{name:26}{values[band].min():10.2e}{values[band].max():10.2e}")
        if (wrong := band & ((values != 0.0) != bool(top))).any():
            faults.append(f"top layer {name}: {intervals(wrong)} should {'not ' * len(top)}be 0")

    # Feed the bare scan a 1 at position j, for every j at once, and read the last state.
    scanned, distances = scan(np.eye(N), A)[-1], N - 1 - np.arange(N)
    closed_form = B * A**distances
    if not np.allclose(scanned, closed_form, rtol=1e-9, atol=1e-300):
        faults.append("the scan is not b*a^(i-j)")
    shown = np.quantile(np.flatnonzero(band), [1, 0.5, 0]).astype(int)
    lines += [
        "\nThe bare SSM, h[i] = a*h[i-1] + b*x[i], reaches every j, but ever more faintly:",
        f"{'distance i - j':26}" + "".join(f"{d:10}" for d in distances[shown]),
        f"{'h[i] for a 1 at j':26}" + "".join(f"{h:10.2e}" for h in scanned[shown]),
        f"{f'b*a^(i-j), with b = {B:g}':26}" + "".join(f"{h:10.2e}" for h in closed_form[shown]),
    ]
    return reachable.report(lines, faults)


if __name__ == "__main__":
    sys.exit(main())
