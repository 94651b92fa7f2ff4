"""`influence` beside PyTorch and JAX: the same model and weights, one run, one thread each."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

# Thread pools are sized at import. XLA sizes its own by the cores that the process may use.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
if sys.platform == "linux":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np

import blindband as bb
from blindband.core.model import draw
from peers import twins

W, SINKS, DEPTH = 64, 4, 8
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="the best of these counts (3)")
    rounds = parser.parse_args().rounds
    print(f"window({W}, sinks={SINKS})*{DEPTH}, best of {rounds}")
    for n in PEERS:
        race(n, rounds)
    if sys.platform == "linux":
        for n in (2**20 // 100, 2**20 // 10, 2**17, 2**20):
            alone(n, rounds)


if __name__ == "__main__":
    main()
