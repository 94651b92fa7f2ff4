"""Which keys to try beside those of inputs=, so that a sample cannot miss a page.

A v that is 1 on a run of keys gives that run's weight, so a few calls cover every key. The runs
only point: the keys of the worst one are then read one by one, and judged as any others are.
"""

import numpy as np

from ...core.intervals import Ints
from ..precision import Precision
from .allowed import Allowed
from .answer import Answers, spread_queries
from .calls import Kernel, first_index
from .noise import Sample

RUN = 64  # keys. One of them is 1.6% of the run, which is two of bfloat16's roundings.


def suspect_keys(
    box: Kernel, allowed: Allowed, reference: Kernel | None, noise: Sample, precision: Precision
) -> Ints:
    """At k = 0, a run of neighbours shows keys that are skipped, unmasked or counted twice. On
    noise, a run of scattered keys shows a k or v that was taken from a neighbour."""
    n = allowed.given.n
    answers = Answers(allowed, reference, spread_queries(allowed.given, keys_each=n))
    level = noise._replace(k=np.zeros_like(noise.k))
    neighbours = _worst_run(box, answers, level, np.arange(n), precision)
    scattered = _worst_run(box, answers, noise, np.random.default_rng(0).permutation(n), precision)
    return np.union1d(neighbours, scattered)


def _worst_run(
    box: Kernel, answers: Answers, sample: Sample, keys: Ints, precision: Precision
) -> Ints:
    """The run whose weight is farthest from the answer's, in units of what rounding allows."""
    answer = answers.to(sample)
    worst, largest = keys[:0], 0.0
    for block in box.given.blocks(keys, RUN):
        weights = box.weights(sample.q, sample.k, block, RUN)[:, :, answers.queries]
        expected = answer.weights(block, RUN)
        off = np.abs(weights - expected) / precision.weight_slack(expected, box.given.n, RUN)
        off[np.isnan(off)] = np.inf
        if off.max() > largest:
            largest = off.max()
            run = first_index(off == largest)[3]
            worst = block[run * RUN : (run + 1) * RUN]
    return worst
