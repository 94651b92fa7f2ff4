"""How far rounding can take a kernel from the answer."""

from dataclasses import replace

import numpy as np

from ...core.arrays import least_number
from ...core.intervals import Bools, Floats
from ..inputs import PADDING
from ..precision import CEILING, FLOAT32, ROUNDINGS, Precision, shares_off, sizes_of
from .allowed import Allowed
from .answer import Answers
from .calls import Kernel
from .noise import (
    Sample,
    jiggled,
    measured_precision,
    root_mean_square,
    score_spread,
    uses_positions,
)

COARSEST_EPS = CEILING / ROUNDINGS  # so that noisy code cannot excuse any difference at all
USUALLY = 1 / 4  # of the slack. Right kernels seldom use more, so more gets a warning.
NEGLIGIBLE = 1e-3  # of a row's size, or one rounding in float16: too little to warn of
JIGGLES = 32  # one moves two keys that nearly tie far enough apart about one time in three
FEW_JIGGLES = 8  # where only a warning is at stake


class Slack:
    """The most that rounding explains, as a share of each row's size. It has two parts:

    direct   the roundings of the weights and the output, and the weights too small to be held
    sway     how far the answer moves when k and v are changed by about a rounding. That is far
             where large scores nearly tie, or where the values cancel
    """

    def __init__(self, box: Kernel, answers: Answers, noise: Sample, precision: Precision) -> None:
        self.answers = answers
        self.given = box.given
        self.precision = precision  # the coarser of the kernel's and the reference's
        self.usual_eps = precision.eps
        self.spread = 1.0  # of the scores on noise
        self.size_of_k = root_mean_square(noise.k)  # on noise
        self.least_output = least_number(box.output_type)  # no smaller difference can be held
        if reference := answers.reference:
            self._allow_for(reference, box, noise)

    def _allow_for(self, reference: Kernel, box: Kernel, noise: Sample) -> None:
        theirs, keys = measured_precision(reference, noise), self.answers.allowed.recent_keys()
        eps, floor = max(self.precision.eps, theirs.eps), max(self.precision.floor, theirs.floor)
        self.usual_eps = eps
        if uses_positions(reference, noise, keys, eps):  # a RoPE angle's rounding grows with n
            eps = max(eps, self.given.n * FLOAT32.eps / ROUNDINGS)
            apart = shares_off(box(*noise), reference(*noise)).max()
            self.usual_eps = float(np.clip(apart, self.usual_eps, eps))
        self.precision = replace(self.precision, eps=eps, floor=floor)
        # Where a norm undoes the size of k, scores stay large.
        self.spread = max(1.0, score_spread(reference, noise, keys))
        self.least_output = max(self.least_output, least_number(reference.output_type))

    def of_weights(self, weights: Floats) -> Floats:
        """How far off each of these weights, on noise, can be."""
        precision = replace(self.precision, eps=self.spread * self.precision.eps)
        return precision.weight_slack(weights, self.given.n)

    def exceeded(self, sample: Sample, expected: Floats, shares: Floats) -> Bools:
        """The rows that are off by more than rounding explains."""
        eps = min(self.precision.eps, COARSEST_EPS)
        of_scores = np.minimum(eps * self._score_sizes(sample), COARSEST_EPS)
        direct = ROUNDINGS * (of_scores + self._lost(sample, expected))
        # Added one at a time, each key may cost a sum half of a rounding.
        direct += self.answers.allowed.width * np.finfo(self.given.dtype).eps / 2
        return self._beyond_the_sway(sample, expected, shares - direct, eps, JIGGLES)

    def unusual(self, sample: Sample, expected: Floats, shares: Floats) -> Bools:
        """The rows that are off by more than right kernels' usually are."""
        eps = min(self.usual_eps, COARSEST_EPS)
        direct = ROUNDINGS * (eps + self._lost(sample, expected))
        excess = np.where(shares > NEGLIGIBLE, shares / USUALLY - direct, 0.0)
        return self._beyond_the_sway(sample, expected, excess, eps, FEW_JIGGLES)

    def _beyond_the_sway(
        self, sample: Sample, expected: Floats, excess: Floats, eps: float, jiggles: int
    ) -> Bools:
        rng, wrong = np.random.default_rng(0), excess > 0
        for _ in range(jiggles):
            if not wrong.any():
                break
            sway = shares_off(self.answers.output(jiggled(sample, eps, rng)), expected)
            wrong &= excess > 2 * np.nan_to_num(sway, posinf=0)  # kernel and answer may each sway
        return wrong

    def _score_sizes(self, sample: Sample) -> Floats:
        """Each row's, from those of q and k; 1 at least. A kernel that takes exp(s - lse) rounds
        lse, which is as large as the scores, and so scales the whole row."""
        q = root_mean_squares(sample.q[:, :, self.answers.queries])
        k = root_mean_squares(root_mean_squares(sample.k)).repeat(self.given.group, axis=1)
        return np.maximum(1.0, self.spread * q * k[..., None] / self.size_of_k)

    def _lost(self, sample: Sample, expected: Floats) -> Floats:
        """The share of each row that may be lost to underflow. If each of n weights lost the
        floor, that could be many times the row, so it is bounded as a rounding is."""
        sizes = sizes_of(expected)
        of_weights = self.precision.floor * _sum_of_values(self.answers.allowed, sample.v) / sizes
        return np.minimum(of_weights, COARSEST_EPS) + self.least_output / sizes


def root_mean_squares(x: Floats) -> Floats:
    """Along the last axis."""
    return np.sqrt(np.einsum("...i,...i->...", x, x, dtype=np.float64) / x.shape[-1])


def _sum_of_values(allowed: Allowed, v: Floats) -> Floats:
    """(batch, heads, 1): how far an output moves if every weight is off by up to 1.

    Errors that lean one way add up as |Σv|, and random ones as sqrt(Σv²).
    """
    given = allowed.given
    sums = np.zeros((given.batch, given.key_heads, 1))
    for b, key_head in np.ndindex(given.batch, given.key_heads):
        held = v[b, key_head, allowed.ids[b] != PADDING].astype(np.float64)
        sums[b, key_head] = (np.abs(held.sum(axis=0)) + np.linalg.norm(held, axis=0)).max()
    return sums.repeat(given.group, axis=1)
