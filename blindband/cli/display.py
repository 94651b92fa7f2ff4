"""Results put into words: strips, strengths and tables, as plain ASCII."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.intervals import Spans, size
from ..core.layers import TINY
from ..core.measure import FADED, Measured, distance_99
from ..read.text import intervals

CELLS, SHADES = 64, ".:-=+*#%@"


def strip(exact: Spans, i: int, measured: Measured | None) -> str:
    """Positions 0..i, left to right. A cell is blank only if all of its positions are blind."""
    cells = min(CELLS, i + 1)
    starts = np.arange(cells + 1) * (i + 1) // cells
    reachable = exact[:, 0].searchsorted(starts[1:]) > exact[:, 1].searchsorted(starts[:-1])
    if measured is None:
        return "|" + "".join(np.where(reachable, "#", " ")) + "|"
    peaks = np.maximum.reduceat(measured.values, starts[:-1])
    visible = peaks >= TINY
    logs = np.log10(peaks[visible])
    scale = [min(logs.min(), logs.max() - 2), logs.max()]  # two decades at least
    levels = np.interp(logs, scale, [0, len(SHADES) - 1]).round().astype(int)
    marks = np.where(reachable, "~", " ")
    marks[visible] = np.array(list(SHADES))[levels]
    return f"|{''.join(marks)}| {peaks[visible].min():.0e} to {peaks.max():.0e}"


def legend(i: int, measured: bool) -> str:
    marks = f"{SHADES} is log influence, ~ underflow" if measured else "# is reachable"
    return f"Strips run from position 0 to {i}: blank is blind, {marks}."


def profile(measured: Measured, sinks: int) -> tuple[dict[str, Any], list[str]]:
    """Where the influence lies, as JSON fields and as lines."""
    values, faint, n = measured.values, measured.underflow, len(measured.values)
    peak, share = int(values.argmax()), values[:sinks].sum() / values.sum()
    within = distance_99(values, sinks)
    facts = {"underflow": faint, "peak": peak, "sink_share": share, "distance_99": within}
    line = f"  peak    at {peak}"
    if peak == n - 1 and values[:-1].any():
        line += f", then {values[:-1].argmax()}"
    line += f"; the sinks hold {100 * share:.3g}%; 99% of the rest" if sinks else "; 99%"
    lines = [f"{line} is within {within:,} back"]
    if len(faint):
        lines += [
            f"  underflow {intervals(faint)}: {size(faint):,} too faint for float64, not blind"
        ]
    elif n >= 36 and values.min() > FADED:  # lost in the middle: weak, where a band is zero
        middle = values[n // 4 : 3 * n // 4].mean()
        ends = {"first 8": values[:8], "previous 8": values[-9:-1], "itself": values[-1:]}
        times = ", ".join(f"{name}: {part.mean() / middle:.3g}x" for name, part in ends.items())
        lines += [f"  middle  {middle:.1e} untrained, not zero. Against that, {times}"]
    return facts, lines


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
