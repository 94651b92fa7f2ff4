"""The audit on random right code, and on the same with one fault.

Run as `python -m blindband.tests.audit.campaign`. A seed decides all of one case. Each kernel is
audited twice, with and without `reference=`.
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

import blindband as bb
from blindband.tests.audit import kernels, later, reported

# A fault is visible if it moves some output by over both these shares of its size, or of the
# usual output's if that is more.
VISIBLE, VISIBLE_IN_EPS = 1e-3, 8


def noise_for(right, rng):
    q, k, v = (rng.standard_normal(x.shape) for x in right.arrays)
    if not right.norm:
        k /= right.scale * k.shape[3] ** 0.5  # so that scores are about 1
    return q, k, v


def is_visible(right, faulty, arrays):
    live = right.allowed.any(axis=3)
    with np.errstate(all="ignore"):
        before, after = (f(*arrays)[live].astype(float) for f in (right, faulty))
    share = max(VISIBLE, VISIBLE_IN_EPS * kernels.EPS[right.kind])
    sizes = np.abs(before).max(axis=1)
    sizes = np.maximum(sizes, np.median(sizes) or sizes.max())  # a sink logit can empty a row
    return not (np.abs(after - before).max(axis=1) <= share * sizes).all()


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
    """A fault's name; and for each way to audit, the outcomes without the fault and with it."""
    kind = "plain kernels" if right.is_plain else "other kernels"
    ways = {"kernels, with reference=": right.reference(), f"{kind}, without": None}

    def audit(kernel, reference):
        options = right.options | {"reference": reference}
        return outcome(bb.assert_kernel, kernel, *right.arrays, right.layer, **options)

    return name, {way: (audit(right, x), audit(faulty, x)) for way, x in ways.items()}


def tuned_trial(seed):
    rng = np.random.default_rng(seed)
    right = kernels.right_case(rng)
    faults = kernels.single_faults(right, rng)
    for name in rng.permutation(list(faults)):
        faulty = replace(right, faults=dict([faults[name]]))
        if is_visible(right, faulty, noise_for(right, rng)):
            return kernel_trial(right, str(name), faulty)
    raise AssertionError("no fault is visible")


def trial_in_turn(faults_of, seed, own_arrays):
    """The kinds take turns. A kernel is drawn again until the fault is visible in it."""
    rng = np.random.default_rng(seed)
    while True:
        right = kernels.right_case(rng)
        faults = list(faults_of(right, rng).items())
        name, faulty = faults[seed % len(faults)]
        if faulty and is_visible(
            right, faulty, right.arrays if own_arrays else noise_for(right, rng)
        ):
            return kernel_trial(right, name, faulty)


def stream_trial(seed):
    rng = np.random.default_rng(seed)
    name, build = list(reported.STREAM_FAULTS.items())[seed % len(reported.STREAM_FAULTS)]
    dtype = kernels.pick(rng, "float64", "float32", "float16")
    step, x = build(rng, dtype), rng.standard_normal((rng.integers(20, 40), 8)).astype(dtype)
    return name, {"streams": [outcome(bb.assert_stream, step(fault), x) for fault in (None, name)]}


TRIALS = {
    "tuned": tuned_trial,
    "activations": partial(trial_in_turn, kernels.activation_faults, own_arrays=True),
    "later": partial(trial_in_turn, later.kernel_faults, own_arrays=True),
    "reported": partial(trial_in_turn, reported.kernel_faults, own_arrays=False),
    "streams": stream_trial,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", choices=TRIALS, nargs="?", default="tuned")
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    rights, faults = defaultdict(Counter), defaultdict(Counter)
    for seed in range(args.first, args.first + args.cases):
        name, outcomes = TRIALS[args.faults](seed)
        for way, (right, faulty) in outcomes.items():
            rights[way][right] += 1
            faults[way][faulty] += 1
            if right in ("failed", "refused") or (right == "warned" and "other" not in way):
                print(f"seed {seed}, {way}: the right one {right}", flush=True)
            if faulty in ("passed", "refused"):
                print(f"seed {seed}, {way}: {faulty}, though {name}", flush=True)
    for way in sorted(rights):
        print(f"{way}: right {dict(rights[way])}; with a fault {dict(faults[way])}")
    alarms = sum(count["failed"] for count in rights.values())
    silent = max(count["passed"] / count.total() for count in faults.values())
    return 1 if alarms or silent >= 0.01 else 0


if __name__ == "__main__":
    sys.exit(main())
