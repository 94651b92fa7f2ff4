"""The audit on random right code, and on the same with one fault.

Run as `python -m blindband.tests.audit.campaign`. A seed decides all of one case. Each kernel is
audited with `reference=`, and without. It exits 1 if right code fails, or if a fault passes that
moves a row by over 10% on the kernel's own arrays. It also exits 1 if 1% of the faults pass, but
not for the fresh ones: a bar to clear would be a reason to tune on them, or to drop some.
"""

import argparse
import sys
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

import blindband as bb
from blindband.tests.audit import conversations, fresh, kernels, later, reported

# A fault is visible if it moves some output by over both these shares of its size, or of the
# median size in its head if that is more.
VISIBLE, VISIBLE_IN_EPS = 1e-3, 8
PROMISE = 0.1  # of a row's own size
MOST_SILENT = 0.01


@dataclass
class Trial:
    fault: str
    outcomes: dict  # for each way to audit: right code's, and the faulty one's or None
    must_show: bool = False


def noise_for(right, rng):
    q, k, v = (rng.standard_normal(x.shape) for x in right.arrays)
    if not right.norm:
        k /= right.scale * k.shape[3] ** 0.5  # so that scores are about 1
    return q, k, v


def moves_and_sizes(right, faulty, arrays):
    """For each row: how far the fault moves it, and its size. Rows that read no key are masked."""
    with np.errstate(all="ignore"):
        before, after = (f(*arrays).astype(float) for f in (right, faulty))
        moves = np.nan_to_num(np.abs(after - before).max(axis=3), nan=np.inf, posinf=np.inf)
    return (np.ma.array(x, mask=~right.allowed.any(axis=3)) for x in (moves, np.abs(before).max(3)))


def is_visible(right, faulty, arrays):
    moves, sizes = moves_and_sizes(right, faulty, arrays)
    sizes = np.maximum(sizes, np.ma.median(sizes, axis=2, keepdims=True))
    return (moves > max(VISIBLE, VISIBLE_IN_EPS * kernels.EPS[right.kind]) * sizes).any()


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
    def audit(kernel, reference=None):
        options = right.options | {"reference": reference}
        return outcome(bb.assert_kernel, kernel, *right.arrays, right.layer, **options)

    reference = right.reference()
    outcomes = {"kernels, with reference=": (audit(right, reference), audit(faulty, reference))}
    if right.is_plain:
        outcomes["plain kernels, without"] = audit(right), audit(faulty)
    else:  # it warns even when it is right, so a warning about its fault would show nothing
        outcomes["other kernels, without"] = audit(right), None
    moves, sizes = moves_and_sizes(reference, faulty, right.arrays)
    return Trial(name, outcomes, must_show=bool((moves > PROMISE * sizes).any()))


def tuned_trial(seed, setting=kernels.short_setting):
    rng = np.random.default_rng(seed)
    right = kernels.right_case(rng, setting)
    faults = kernels.single_faults(right, rng)
    for name in rng.permutation(list(faults)):
        faulty = replace(right, faults=dict([faults[name]]))
        if is_visible(right, faulty, noise_for(right, rng)):
            return kernel_trial(right, str(name), faulty)
    raise AssertionError("no fault is visible")


def trial_in_turn(faults_of, seed, setting=kernels.short_setting, *, own_arrays):
    """The kinds take turns. A kernel is drawn again until the fault is visible in it."""
    rng = np.random.default_rng(seed)
    while True:
        right = kernels.right_case(rng, setting)
        name, faulty = in_turn(faults_of(right, rng), seed)
        if faulty and is_visible(
            right, faulty, right.arrays if own_arrays else noise_for(right, rng)
        ):
            return kernel_trial(right, name, faulty)


def in_turn(kinds, seed):
    return list(kinds.items())[seed % len(kinds)]


def stream_trial(seed):
    rng = np.random.default_rng(seed)
    name, build = in_turn(reported.STREAM_FAULTS, seed)
    dtype = kernels.pick(rng, "float64", "float32", "float16")
    step, x = build(rng, dtype), rng.standard_normal((rng.integers(20, 40), 8)).astype(dtype)
    both = [outcome(bb.assert_stream, step(fault), x) for fault in (None, name)]
    return Trial(name, {"streams": both})


def conversation_trial(faults_of, seed):
    """A window of 1,000 to 4,096, of which the audit is not told, and 20 to 2,000 tokens more."""
    rng = np.random.default_rng(seed)
    w, dtype = kernels.log_uniform(rng, 1000, 4096), kernels.pick(rng, "float64", "float32")
    x = rng.standard_normal((w + kernels.log_uniform(rng, 20, 2000), 4)).astype(dtype)
    name, spoil = in_turn(faults_of(rng, w), seed)
    both = [outcome(bb.assert_stream, conversations.ring(w, f, dtype), x) for f in (None, spoil)]
    return Trial(name, {"streams": both})


KERNEL_TRIALS = {
    "tuned": tuned_trial,
    "activations": partial(trial_in_turn, kernels.activation_faults, own_arrays=True),
    "later": partial(trial_in_turn, later.kernel_faults, own_arrays=True),
    "reported": partial(trial_in_turn, reported.kernel_faults, own_arrays=False),
    "fresh": partial(trial_in_turn, fresh.kernel_faults, own_arrays=True),
}
TRIALS = {
    **KERNEL_TRIALS,
    **{f"long-{x}": partial(f, setting=kernels.long_setting) for x, f in KERNEL_TRIALS.items()},
    "streams": stream_trial,
    "conversations": partial(conversation_trial, conversations.faults),
    "fresh-conversations": partial(conversation_trial, fresh.conversation_faults),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", choices=TRIALS, nargs="?", default="tuned")
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    args = parser.parse_args()
    rights, faults, broke_the_promise = defaultdict(Counter), defaultdict(Counter), False
    for seed in range(args.first, args.first + args.cases):
        trial = TRIALS[args.faults](seed)
        for way, (right, faulty) in trial.outcomes.items():
            rights[way][right] += 1
            if right in ("failed", "refused") or (right == "warned" and faulty):
                print(f"seed {seed}, {way}: the right one {right}", flush=True)
            if faulty:
                faults[way][faulty] += 1
            if faulty in ("passed", "refused"):
                print(f"seed {seed}, {way}: {faulty}, though {trial.fault}", flush=True)
            broke_the_promise |= faulty == "passed" and trial.must_show

    alarms = sum(count["failed"] for count in rights.values())
    every_way = sum(faults.values(), Counter())
    silent = every_way["passed"] / every_way.total()
    for way in sorted(rights):
        print(f"{way}: right {dict(rights[way])}; with a fault {dict(faults[way])}")
    too_many_passed = silent >= MOST_SILENT and "fresh" not in args.faults
    return 1 if alarms or broke_the_promise or too_many_passed else 0


if __name__ == "__main__":
    sys.exit(main())
