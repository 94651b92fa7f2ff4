"""`influence` beside PyTorch and JAX, on one model; and the audits beside the code that they call.

All in one run, on one thread each.
"""

import argparse
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# Thread pools are sized at import. XLA sizes its own by the cores that the process may use.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
if sys.platform == "linux":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch

import blindband as bb
from blindband.core.tiled_jacobian import draw
from peers import twins

W, SINKS, DEPTH = 64, 4, 8
KERNEL_HEADS, KERNEL_WIDTH = (1, 4), 64
# Queries, keys and inputs=. One query is a decode step.
KERNEL_CASES = ((2048, 2048, None), (1, 2**14, None), (1, 2**17, None), (1, 2**17, [0]))
PEERS = {
    4096: {"PyTorch, dense mask": twins.dense_influence},
    32768: {"PyTorch, blocked": twins.blocked_influence, "JAX, blocked, jit": twins.jax_influence},
}
# A fresh process, so that its peak memory is blindband's alone. Linux only.
ALONE = """import re, sys, timeit, blindband as bb
n, rounds = map(int, sys.argv[1:])
run = lambda: bb.influence([bb.Window({}, {})] * {}, n)
print(min(timeit.repeat(run, number=1, repeat=rounds)))
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""

MODEL_WINDOWS = (128, 1024, 4096)
MODEL_ALONE = """import re, sys, time, blindband as bb
from peers import tiny
keys = tiny.small("mistral", num_hidden_layers=2, sliding_window=int(sys.argv[1]))
model, calls, inside = tiny.built(keys, attention="sdpa"), [], []
peak = lambda: re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
model.model.embed_tokens.register_forward_hook(lambda m, a, out: calls.append(out.shape[1]))
model.register_forward_pre_hook(lambda *_: inside.append(-time.perf_counter()))
model.register_forward_hook(lambda *_: inside.append(time.perf_counter()))
before, start = peak(), time.perf_counter()
bb.assert_model(model)
long = sum(tokens > 100 for tokens in calls)
print(time.perf_counter() - start, sum(inside), len(calls), long, before, peak())"""


def seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def race(n: int, rounds: int) -> None:
    ours = partial(bb.influence, [bb.Window(W, SINKS)] * DEPTH, n)
    runs = {name: peer(*draw(DEPTH, n, seed=0), W, SINKS) for name, peer in PEERS[n].items()}
    for run in runs.values():  # also the warm-up; with no atol, the zeros must match exactly
        np.testing.assert_allclose(run(), ours(), rtol=1e-9)
    runs = {"blindband": ours, **runs}
    times = np.array([[seconds(run) for run in runs.values()] for _ in range(rounds)])
    for name, column in zip(runs, times.T, strict=True):
        best, ratio = column.min(), column.min() / times[:, 0].min()
        print(f"{n:>9,}  {name:<20} {best:7.2f} s {ratio:6.1f}x  (slowest {column.max():.2f} s)")


def alone(n: int, rounds: int) -> None:
    command = [sys.executable, "-c", ALONE.format(W, SINKS, DEPTH), str(n), str(rounds)]
    best, kilobytes = map(float, subprocess.check_output(command, cwd=sys.path[0]).split())
    print(f"{n:>9,}  {'blindband':<20} {best:7.2f} s {kilobytes * 1024 / 1e9:6.2f} GB at peak")


def kernel_audit(queries: int, n: int, inputs: list[int] | None, rounds: int) -> None:
    """Against the time of the calls that it makes. The memory is NumPy's, so without SDPA's."""
    q, k, v = np.random.default_rng(0).standard_normal((3, *KERNEL_HEADS, n, KERNEL_WIDTH), "f")
    q, at = q[:, :, -queries:].copy(), np.arange(n)
    mask = torch.tensor(twins.sink_window(at[-queries:, None], at, W, SINKS))
    attend = partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=mask)
    calls: list[float] = []

    def kernel(*given: Any) -> Any:
        start = time.perf_counter()
        out = attend(*map(torch.from_numpy, given))
        calls.append(time.perf_counter() - start)
        return out.numpy()

    audit = partial(bb.assert_kernel, kernel, q, k, v, bb.Window(W, SINKS), inputs=inputs)
    tracemalloc.start()
    audit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    runs = []
    for _ in range(rounds):
        calls.clear()
        runs.append((seconds(audit), sum(calls)))
    best, inside = min(runs)
    print(
        f"{n:>9,}  assert_kernel, {queries:,} queries, inputs={inputs}: {best:.2f} s,"
        f" {inside:.2f} s of it in {len(calls)} calls of SDPA; {peak / 1e6:.0f} MB at peak,"
        f" {peak / k.nbytes:.1f} times k"
    )


def model_audit(w: int, rounds: int) -> None:
    """A two-layer Mistral, in a fresh process. The memory is the whole process's."""
    command = [sys.executable, "-c", MODEL_ALONE, str(w)]
    runs = [subprocess.check_output(command, cwd=sys.path[0]).split() for _ in range(rounds)]
    best, inside, calls, long, before, peak = min([*map(float, run)] for run in runs)
    print(
        f"{w:>9,}  assert_model: {best:.1f} s, {inside:.1f} s of it in {calls:.0f} calls,"
        f" {long:.0f} of them over 100 tokens; {peak * 1024 / 1e6:.0f} MB at peak, from"
        f" {before * 1024 / 1e6:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the best of these counts (3)")
    parser.add_argument("--only", choices=["influence", "audit"], help="run one of the two parts")
    args = parser.parse_args()
    print(f"window({W}, sinks={SINKS})*{DEPTH}, best of {args.rounds}")
    if args.only != "audit":
        for n in PEERS:
            race(n, args.rounds)
        if sys.platform == "linux":
            for n in (2**20 // 100, 2**20 // 10, 2**17, 2**20):
                alone(n, args.rounds)
    if args.only != "influence":
        for queries, n, inputs in KERNEL_CASES:
            kernel_audit(queries, n, inputs, args.rounds)
        for w in MODEL_WINDOWS if sys.platform == "linux" else ():
            model_audit(w, args.rounds)


if __name__ == "__main__":
    main()
