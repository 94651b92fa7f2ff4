"""assert_kernel on random right kernels, and on each with one random fault.

Run as `python -m blindband.tests.audit.campaign`. A seed decides all of one case.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

import blindband as bb
from blindband.tests.audit import kernels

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


def kernel_outcome(case, with_reference=True):
    """A kernel that is not plain attention is given its reference, as a user would."""
    reference = case.reference() if with_reference and not case.is_plain else None
    given = (case, *case.arrays, case.layer)
    return outcome(bb.assert_kernel, *given, reference=reference, **case.options)


def trial(seed, with_reference=True):
    """Whether the kernel is plain, its outcome, the fault's name, and the faulty one's outcome."""
    rng = np.random.default_rng(seed)
    right = kernels.right_case(rng)
    name, faulty = with_a_visible_fault(right, rng)
    outcomes = [kernel_outcome(case, with_reference) for case in (right, faulty)]
    return right.is_plain, outcomes[0], name, outcomes[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=4000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--no-reference", action="store_true", help="never pass reference=")
    args = parser.parse_args()
    counts = {name: Counter() for name in ("right, plain", "right, other", "with a fault")}
    for seed in range(args.first, args.first + args.cases):
        is_plain, right, name, faulty = trial(seed, not args.no_reference)
        counts["right, plain" if is_plain else "right, other"][right] += 1
        counts["with a fault"][faulty] += 1
        if right in ("failed", "refused") or (is_plain and right == "warned"):
            print(f"seed {seed}: a right kernel {right}", flush=True)
        if faulty != "failed":
            print(f"seed {seed}: {faulty}, though {name}", flush=True)
    for name, count in counts.items():
        print(f"{name}: {dict(count)}")
    alarms = counts["right, plain"]["failed"] + counts["right, other"]["failed"]
    return 1 if alarms or counts["with a fault"]["passed"] >= 0.01 * args.cases else 0


if __name__ == "__main__":
    sys.exit(main())
