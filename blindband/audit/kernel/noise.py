"""A kernel on random q, k and v, and how it rounds them, which their types alone cannot tell."""

from dataclasses import dataclass, replace

import numpy as np

from ...core.arrays import finfo, host, like
from ...core.intervals import Floats
from ..precision import BFLOAT16, FLOAT16, FLOAT32, Precision, check_repeats
from .calls import Kernel

STEP = 2.0**-8  # enough to change how bfloat16 rounds, while its cube is near float32's rounding
EPS_IN_SIGMAS = 4  # a type's eps is about this many standard deviations of one rounding
FINEST_EPS = 1e-6  # float64 kernels often do a part in float32
HALF_FROM = 2e-5  # rounding above this comes from a 16-bit float somewhere


@dataclass(frozen=True)
class Noise:
    """Standard normal q, k and v, and the kernel's output for them."""

    q: Floats
    k: Floats
    v: Floats
    output: Floats


def draw_noise(box: Kernel, rng: np.random.Generator) -> Noise:
    """The values are rounded to the caller's types, so they are just what the kernel gets."""
    q, k, v = (
        host(like(x, rng.standard_normal(x.shape, np.float32))).astype(box.noise_dtype)
        for x in box.arrays
    )
    box(q, k, v)  # so that a kernel which uses its last call's q is a fault, and not unrepeatable
    return Noise(q, k, v, box.finite(box(q, k, v)))


def root_mean_square(x: Floats) -> float:
    return float(np.sqrt(np.square(x, dtype=np.result_type(x, np.float32)).mean()))


def measured_precision(box: Kernel, noise: Noise) -> Precision:
    """Take three small steps along a line. A smooth function has next to no third difference, so
    what is left of it is rounding."""
    first, difference = (box.finite(box(noise.q, noise.k, noise.v)) for _ in range(2))
    size = root_mean_square(first) or 1.0
    if root_mean_square(difference - first) > BFLOAT16.stray * size:
        check_repeats(box.name, first, difference, 0, "Turn off dropout, and reset any cache")
    for steps, coefficient in ((1, -3), (2, 3), (3, -1)):
        k, v = (x + steps * STEP * np.roll(x, 1, axis=2) for x in (noise.k, noise.v))
        difference += coefficient * box(noise.q, k, v)
    sigma = root_mean_square(difference) / size / 20**0.5  # 20 = 1² + 3² + 3² + 1²

    eps = max(box.eps, EPS_IN_SIGMAS * sigma, FINEST_EPS)
    if eps < HALF_FROM:
        return replace(FLOAT32, eps=eps)
    least_numbers = [float(finfo(x).tiny) * float(finfo(x).eps) for x in box.arrays]  # for fp8
    return replace(FLOAT16, eps=max(eps, FLOAT16.eps), floor=max(FLOAT16.floor, *least_numbers))
