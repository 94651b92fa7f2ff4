"""How faint a path through a recurrent state is: an input at j weighs a^(i-j) at output i."""

import math
from collections.abc import Sequence
from typing import Any

from ..core.exact import support
from ..core.intervals import Spans, complement, holds
from ..core.layers import SSM, TINY, Causal, Conv
from ..describe import spans_text
from .display import power, table
from .question import Question
from .report import Report

RESOLUTION = {"bfloat16": 2.0**-7, "float32": 2.0**-23}  # the gap between 1 and the next number
DIGITS = 3  # of 1 - a, when a decay is advised


def below_from(a: float, eps: float) -> int | None:
    """The least distance at which the weight is under eps; None if the state never decays."""
    return math.floor(math.log(eps, a)) + 1 if a < 1 else None


def decay_needed(distance: int, eps: float) -> float:
    """The decay that leaves a weight of eps at that distance."""
    return float(eps ** (1 / distance))


def rounded_up(a: float) -> float:
    """To DIGITS digits of 1 - a."""
    scale: int = 10 ** (DIGITS - 1 - math.floor(math.log10(1 - a)))
    return math.ceil(a * scale) / scale


def kernel_fields(a: float, band: Spans, i: int) -> dict[str, Any]:
    if not len(band):
        return {"ssm_kernel_min": None, "ssm_kernel": None}
    far = i - int(band[0, 0])
    fields: dict[str, Any] = {"min_log10": far * math.log10(a), "underflow": a**far < TINY}
    for name, eps in RESOLUTION.items():
        fields[name] = {"below_from": below_from(a, eps), "decay_needed": decay_needed(far, eps)}
    return {"ssm_kernel_min": a**far, "ssm_kernel": fields}


def kernel_lines(stack: Sequence[Causal], band: Spans, i: int) -> list[str]:
    """The weight across the band, in the stack's one SSM: never zero, soon negligible."""
    (a,) = (layer.decay for layer in stack if layer.recurrent)
    near, far = i - int(band[-1, 1]), i - int(band[0, 0])
    distances = sorted({near, (near + far) // 2, far})
    weights = [power(d * math.log10(a)) for d in distances]
    lines = table([["distance i - j", *distances], [f"the SSM's weight, {a}^(i-j)", *weights]])
    for name, eps in RESOLUTION.items():
        if lost := below_from(a, eps):
            remedy = f"a >= {rounded_up(decay_needed(far, eps))} keeps this band above it"
            lines.append(f"It is below {name}'s resolution from distance {lost:,}; {remedy}.")
    if held := below_from(a, RESOLUTION["float32"]):
        # The other layers carry an input part of the way, so the state need not span it all.
        rounded = [Conv(min(held, i + 1)) if layer.recurrent else layer for layer in stack]
        if not holds(support(rounded, i + 1, i), band[:1, 0]).any():
            lines.append(f"So with a = {a}, float32 rounds away the path from the band's far end.")
    return lines


def own_state(report: Report, q: Question, stack: Sequence[Causal]) -> None:
    """If only the stack's own recurrent layers close its band, say how faint that path is."""
    states = [layer for layer in stack if isinstance(layer, SSM)]
    if not states:
        return
    others = [layer for layer in q.attending.caching[: len(stack)] if not layer.recurrent]
    band = complement(support(others, q.n, q.i), q.i)
    if not len(band):
        return
    report.say("", f"Only a recurrent state connects the band {spans_text(band)} to the output.")
    if not all(layer.has_own_decay for layer in states):  # as from a config, or a bare `ssm`
        report.say("How strongly depends on how fast that state decays.")
    elif len(states) > 1:
        report.say("Paths through several states add up, so no one decay gives their strength.")
    else:
        report.say(*kernel_lines(stack, band, q.i))
