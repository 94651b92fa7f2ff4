"""The picture: influence against position. A log axis has no zero, so zeros get their own lanes."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from ..core.intervals import Floats, Spans, gaps, holds, runs, union
from ..core.layers import TINY
from ..core.measure import Measured

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
PIXELS = 2000

Curve = tuple[Spans, Measured | None]  # the exact support, and the measurement if there is one


def check(path: Path) -> None:
    """Refuse before measuring, rather than after."""
    if find_spec("matplotlib") is None:
        raise ValueError(
            '--plot needs matplotlib: pip install matplotlib, or pip install ".[plot]"'
        )
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot {path}: the name must end in one of {' '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot {path}: there is no folder {path.parent}")


def _bars(spans: Spans) -> list[tuple[float, float]]:
    return [(lo - 0.5, hi - lo + 1) for lo, hi in spans.tolist()]


def _influence(axes: Any, name: str, values: Floats, colour: str) -> None:
    visible = np.pad(values >= TINY, 1)
    alone = visible[1:-1] & ~visible[:-2] & ~visible[2:]  # a line cannot show these
    shown = np.where(visible[1:-1], values, np.nan)
    axes.semilogy(shown, ".-", markevery=alone.tolist(), ms=3, lw=1.2, color=colour, label=name)


def draw(path: Path, title: str, curves: Mapping[str, Curve], i: int, sinks: int) -> None:
    """A lane for each stack: its measured zeros under its influence, or else its exact support."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    found = [measured for _, measured in curves.values() if measured]
    height = 4.2 + 0.2 * len(curves) if found else 1.4 + 0.4 * len(curves)
    figure = Figure(figsize=(9, height), layout="constrained")
    if found:
        top, lanes = figure.subplots(2, sharex=True, height_ratios=[14, len(curves)])
        top.set_ylabel("influence (norm of the Jacobian block)")
        top.grid(alpha=0.25)
    else:
        top = lanes = figure.subplots()
    for lane, (name, (exact, measured)) in enumerate(curves.items()):
        colour, row = f"C{lane}", (lane - 0.35, 0.7)
        if measured:
            _influence(top, name, measured.values, colour)
            blind = runs((measured.values == 0.0) & ~holds(measured.underflow, np.arange(i + 1)))
            lanes.broken_barh(_bars(blind), row, color="0.4", lw=0)
            lanes.broken_barh(_bars(measured.underflow), row, fc="none", ec=colour, hatch="////")
        else:  # a gap too narrow to see is filled, and an outline keeps 4 sinks in 1M visible
            slack = np.array([0, i // PIXELS])
            blind = gaps(exact := union(exact + slack) - slack, i)
            lanes.broken_barh(_bars(blind), row, color="0.4", lw=0)
            lanes.broken_barh(_bars(exact), row, color="C0", lw=1.5)
        for start, width in _bars(blind):
            if width > i / 6:
                label = "exactly 0" if found else "blind"
                lanes.text(start + width / 2, lane, label, c="w", ha="center", va="center")
    keys = [Patch(color="0.4", label="blind")]
    if not found:
        keys.append(Patch(color="C0", label="can reach it"))
    elif sinks:
        top.axvspan(-0.5, min(sinks, i + 1) - 0.5, color="0.85", label="sinks", zorder=0)
    if any(len(measured.underflow) for measured in found):
        keys.append(Patch(fc="none", ec="0.4", hatch="////", label="underflow: not blind"))
    handles = top.get_legend_handles_labels()[0]
    figure.legend(handles=[*handles, *keys], loc="outside right upper", frameon=False)
    top.set_title(shorten(title, 80))
    lanes.set_yticks(range(len(curves)), list(curves))
    lanes.set(xlabel="input position", ylim=(len(curves) - 0.4, -0.6))
    figure.savefig(path, dpi=130)
