"""Results put into words: strips, strengths and tables, as plain ASCII."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.intervals import Bools, Ints, Spans, complement, size
from ..core.layers import TINY
from ..core.measure import NEAR_UNDERFLOW, Measured, distance_99
from ..describe import spans_text

CELLS = 64
SHADES = "123456789"
BLIND, PARTLY_BLIND, REACHABLE, UNDERFLOW = ".", "/", "#", "~"  # the first three are the lesson's
LEAST_DECADES = 2  # that the shades span, so that a flat profile looks flat
END = 8  # positions that count as one end of the context
LEAST_WITH_A_MIDDLE = 4 * (END + 1)  # so that the middle half touches neither end


def _touches(spans: Spans, starts: Ints) -> Bools:
    """For each cell, from one start to the next, whether it holds any of these positions."""
    return spans[:, 0].searchsorted(starts[1:]) > spans[:, 1].searchsorted(starts[:-1])


def strip(exact: Spans, i: int, measured: Measured | None) -> str:
    """Positions 0..i, left to right, several to a cell."""
    cells = min(CELLS, i + 1)
    starts = np.arange(cells + 1) * (i + 1) // cells
    reachable = _touches(exact, starts)
    marks = np.where(reachable, UNDERFLOW if measured else REACHABLE, BLIND)
    scale = ""
    if measured:
        peaks = np.maximum.reduceat(measured.values, starts[:-1])
        visible = peaks >= TINY
        logs = np.log10(peaks[visible])
        ends = [min(logs.min(), logs.max() - LEAST_DECADES), logs.max()]
        levels = np.interp(logs, ends, [0, len(SHADES) - 1]).round().astype(int)
        marks[visible] = np.array(list(SHADES))[levels]
        scale = f" {peaks[visible].min():.0e} to {peaks.max():.0e}"
    marks[reachable & _touches(complement(exact, i), starts)] = PARTLY_BLIND
    return f"|{''.join(marks)}|{scale}"


def legend(i: int, measured: bool) -> str:
    shades = f"{SHADES[0]} to {SHADES[-1]} log influence, {UNDERFLOW} underflow"
    rest = shades if measured else f"{REACHABLE} reachable"
    return f"Strips show inputs 0 to {i}: {BLIND} blind, {PARTLY_BLIND} partly blind, {rest}."


def sink_share(measured: Measured, sinks: int) -> float:
    return float(measured.values[:sinks].sum() / measured.values.sum())


def profile(measured: Measured, sinks: int) -> list[str]:
    """Where the influence lies."""
    values, n = measured.values, len(measured.values)
    peak = f"at {values.argmax()}"
    if values.argmax() == n - 1 and values[:-1].any():
        peak += f", then {values[:-1].argmax()}"
    most = "99%"
    if sinks:
        most = f"the sinks hold {100 * sink_share(measured, sinks):.3g}%; 99% of the rest"
    lines = [f"  peak    {peak}; {most} is within {distance_99(values, sinks):,} back"]

    if len(faint := measured.underflow):
        lines.append(
            f"  underflow {spans_text(faint)}: {size(faint):,} too faint for float64, not blind"
        )
    elif n >= LEAST_WITH_A_MIDDLE and values.min() > NEAR_UNDERFLOW:
        # Lost in the middle: weak, where a band is zero.
        middle = values[n // 4 : 3 * n // 4].mean()
        ends = {
            f"first {END}": values[:END],
            f"previous {END}": values[-END - 1 : -1],
            "itself": values[-1:],
        }
        times = ", ".join(f"{name}: {part.mean() / middle:.3g}x" for name, part in ends.items())
        lines.append(f"  middle  {middle:.1e} untrained, not zero. Against that, {times}")
    return lines


def power(log10: float) -> str:
    """10^log10 in scientific notation, however far below float64's range."""
    digits, carry = f"{10 ** (log10 % 1):.2e}".split("e")
    return f"{digits}e{math.floor(log10) + int(carry):+03d}"


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Aligned columns: the first to the left, the others to the right."""
    cells = [[f"{x:,}" if isinstance(x, int) else str(x) for x in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in cells
    ]
