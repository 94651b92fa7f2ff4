"""Random q, k and v, and how a kernel rounds them, which their types alone cannot tell."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...core.arrays import finfo, host, least_number, like
from ...core.intervals import Bools, Floats, Ints
from ..inputs import non_finite_rows
from ..precision import BFLOAT16, FLOAT16, FLOAT32, ROUNDINGS, Precision, check_repeats
from .calls import Kernel
from .given import Given

NOISE = "random q, k and v"
LOUD = 4  # times the size of the noise, for a change that must show
HIGH_SCORE = 15  # beside it a sink logit has no weight. Its exp fits in float32, not in float16.
BFLOAT16_BITS = np.uint32(0xFFFF0000)  # of a float32
STEP = 2.0**-8  # enough to change how bfloat16 rounds, while its cube is near float32's rounding
EPS_IN_SIGMAS = 4  # a type's eps is about this many standard deviations of one rounding
FINEST_EPS = 1e-6  # float64 kernels often do a part in float32
HALF_FROM = 2e-5  # rounding above this comes from a 16-bit float somewhere


class Sample(NamedTuple):
    q: Floats
    k: Floats
    v: Floats


def draw_noise(given: Given, size_of_k: float = 1) -> Sample:
    """Normal values, rounded to bfloat16 and to the caller's types, so that casts lose nothing."""
    rng, values = np.random.default_rng(0), list[Floats]()
    for x, size in zip(given.arrays, (1, size_of_k, 1), strict=True):
        drawn = rng.standard_normal(x.shape, np.float32) * np.float32(size)
        drawn.view(np.uint32)[...] &= BFLOAT16_BITS
        values.append(host(like(x, drawn)).astype(given.noise_dtype))
    return Sample(*values)


def shifted(noise: Sample, scores: float | Floats) -> Sample:
    """The noise with that much added to each row's scores, through the last feature of q and k.

    v gets one too, so that the output shows what the weights sum to.
    """
    q, k, v = (x.copy() for x in noise)
    # The noise's own scores are about 1, so the scale is about 1 / (√D times the size of k).
    products = np.asarray(scores) * q.shape[3] ** 0.5
    constant = np.abs(products).max() ** 0.5 or 1.0
    q[..., -1] = products / constant
    k[..., -1] = constant * root_mean_square(noise.k)
    v[..., -1] = LOUD
    return Sample(q, k, v)


def jiggled(sample: Sample, eps: float, rng: np.random.Generator) -> Sample:
    """k and v as rounding might leave them: off in each number, and in each key's score as one."""

    def errors(*shape: int) -> Floats:
        return 1 + eps * rng.standard_normal(shape, np.float32)

    q, k, v = sample
    return Sample(q, k * errors(*k.shape) * errors(*k.shape[:3], 1), v * errors(*v.shape))


def score_spread(box: Kernel, noise: Sample, keys: Ints) -> float:
    """The standard deviation of a row's scores for these keys; 1 if no row has two of them.

    The log of a weight, less its log at k = 0, is its score plus a constant for the row.
    """
    weights, level = box.weights(noise.q, noise.k, keys), box.weights(0.0, 0.0, keys)
    scores = np.ma.log(weights) - np.ma.log(level)  # with the zeros left out
    spread = np.sqrt(scores.var(axis=3, ddof=1).mean())
    return float(np.ma.filled(spread, 1.0)) or 1.0


def uses_positions(box: Kernel, noise: Sample, keys: Ints, eps: float) -> bool:
    """Whether these keys get unequal weights though they have one k, as under RoPE or a bias."""
    weights = np.ma.masked_equal(box.weights(noise.q, noise.k[:, :, :1], keys), 0)
    least, largest = weights.min(axis=3), weights.max(axis=3)
    return bool(np.ma.filled(largest - least > ROUNDINGS * eps * largest, False).any())


def overflowed(outputs: Floats) -> Bools:
    """The rows that look as an overflow leaves them: NaN or infinite, or else all 0."""
    return non_finite_rows(outputs) | ~outputs.any(axis=3)


def overflows(box: Kernel, noise: Sample) -> bool:
    """Whether high scores overflow, as exp does in float16 if no maximum is subtracted."""
    return bool(overflowed(box(*shifted(noise, HIGH_SCORE)))[~box.ignored].any())


def root_mean_square(x: Floats) -> float:
    return float(np.sqrt(np.square(x, dtype=np.float64).mean()))


def measured_precision(box: Kernel, noise: Sample) -> Precision:
    """Take three small steps along a line. A smooth function has next to no third difference, so
    what is left of it is rounding."""
    least_eps = max(box.eps_of_types, FINEST_EPS)
    box(*noise)  # so that a kernel which uses its last call's q is a fault, and not unrepeatable
    first, difference = (box.finite(box(*noise), NOISE) for _ in range(2))
    size = root_mean_square(first) or 1.0
    if root_mean_square(difference - first) > BFLOAT16.stray * size:
        check_repeats(box.name, first, difference, 0, "Turn off dropout, and reset any cache")
    for steps, coefficient in ((1, -3), (2, 3), (3, -1)):
        k, v = (x + steps * STEP * np.roll(x, 1, axis=2) for x in (noise.k, noise.v))
        difference += coefficient * box(noise.q, k, v)
    sigma = root_mean_square(difference) / size / 20**0.5  # 20 = 1² + 3² + 3² + 1²

    eps = max(least_eps, EPS_IN_SIGMAS * sigma)
    if eps < HALF_FROM:
        return replace(FLOAT32, eps=eps)
    least = max(least_number(finfo(x)) for x in box.given.arrays)  # fp8's is above float16's
    floor = max(FLOAT16.floor, least)
    return replace(FLOAT16, eps=max(eps, FLOAT16.eps), floor=floor)
