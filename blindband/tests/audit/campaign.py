"""The audit on random right code, and on the same with one fault.

Run as `python -m blindband.tests.audit.campaign`. A seed decides all of one case.
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np

import blindband as bb
from blindband.tests.audit import kernels, reported

# A fault is visible if, on noise, it moves some output by over both these shares of its size.
VISIBLE, VISIBLE_IN_EPS = 1e-3, 8


def is_visible(right, faulty, rng):
    q, k, v = (rng.standard_normal(x.shape) for x in right.arrays)
    if not right.norm:
        k /= right.scale * k.shape[3] ** 0.5  # so that scores are about 1
    live = right.allowed.any(axis=3)
    with np.errstate(all="ignore"):
        before, after = right(q, k, v)[live], faulty(q, k, v)[live]
    share = max(VISIBLE, VISIBLE_IN_EPS * kernels.EPS[right.kind])
    return bool((np.abs(after - before).max(axis=1) > share * np.abs(before).max(axis=1)).any())


def with_a_visible_fault(right, rng):
    faults = kernels.single_faults(right, rng)
    for name in rng.permutation(list(faults)):
        stage, change = faults[name]
        faulty = replace(right, faults={stage: change})
        if is_visible(right, faulty, rng):
            return str(name), faulty
    raise AssertionError("no fault is visible")


def outcome(audit, *args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            audit(*args, **options)
        except AssertionError:
            return "failed"
        except ValueError:
            return "refused"
    return "warned" if caught else "passed"


def kernel_trial(right, name, faulty):
    """The kind of right code and its outcome; the fault's name and its outcome.

    A kernel that is not plain attention is given its reference, as a user would.
    """
    options = right.options | {"reference": None if right.is_plain else right.reference()}
    outcomes = [
        outcome(bb.assert_kernel, kernel, *right.arrays, right.layer, **options)
        for kernel in (right, faulty)
    ]
    return "plain kernels" if right.is_plain else "other kernels", outcomes[0], name, outcomes[1]


def tuned_trial(seed):
    rng = np.random.default_rng(seed)
    right = kernels.right_case(rng)
    return kernel_trial(right, *with_a_visible_fault(right, rng))


def reported_trial(seed):
    """The kinds take turns. A kernel is drawn again until the fault is visible in it."""
    rng = np.random.default_rng(seed)
    names = [*reported.kernel_faults(kernels.right_case(rng), rng), *reported.STREAM_FAULTS]
    name = names[seed % len(names)]
    if name in reported.STREAM_FAULTS:
        dtype = kernels.pick(rng, "float64", "float32", "float16")
        step = reported.STREAM_FAULTS[name](rng, dtype)
        x = rng.standard_normal((rng.integers(20, 40), 8)).astype(dtype)
        right, faulty = (outcome(bb.assert_stream, step(fault), x) for fault in (None, name))
        return "streams", right, name, faulty
    while True:
        right = kernels.right_case(rng)
        faulty = reported.kernel_faults(right, rng)[name]
        if faulty and is_visible(right, faulty, rng):
            return kernel_trial(right, name, faulty)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2400)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--reported", action="store_true", help="the faults of reported.py")
    args = parser.parse_args()
    rights, faults = defaultdict(Counter), defaultdict(Counter)
    for seed in range(args.first, args.first + args.cases):
        kind, right, name, faulty = (reported_trial if args.reported else tuned_trial)(seed)
        rights[kind][right] += 1
        faults[kind][faulty] += 1
        if right != "passed":
            print(f"seed {seed}: one of the right {kind} {right}", flush=True)
        if faulty != "failed":
            print(f"seed {seed}: one of the {kind} {faulty}, though {name}", flush=True)
    for kind in sorted(rights):
        print(f"{kind}: right {dict(rights[kind])}; with a fault {dict(faults[kind])}")
    alarms = sum(count["failed"] for count in rights.values())
    silent = sum(count["passed"] for count in faults.values())
    return 1 if alarms or silent >= 0.01 * args.cases else 0


if __name__ == "__main__":
    sys.exit(main())
