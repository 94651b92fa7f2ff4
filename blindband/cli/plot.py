"""The picture: influence against position. A log axis has no zero, so zeros get their own lanes."""

import os
from argparse import ArgumentTypeError
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any

import numpy as np

from ..core.intervals import Floats, Spans, complement, holds, runs, union
from ..core.layers import TINY
from ..core.measure import Measured
from .measuring import Curves

FORMATS = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
PIXELS = 2000  # more than a lane is wide, so a gap under 1 / PIXELS of it cannot be seen
LABELLED_SHARE = 1 / 6  # a bar that is this much of its lane has room for a word
BLIND_COLOUR, REACHED_COLOUR, SINK_COLOUR = "0.4", "C0", "0.85"


def picture_path(typed: str) -> Path:
    """Refuse before measuring, rather than after."""
    path = Path(os.path.expanduser(typed))
    if find_spec("matplotlib") is None:
        raise ArgumentTypeError("it needs matplotlib: pip install matplotlib")
    if path.is_dir():
        raise ArgumentTypeError(f"{path} is a folder; name a file")
    if path.suffix.lower() not in FORMATS:
        raise ArgumentTypeError(f"{path} must end in one of {' '.join(FORMATS)}")
    if not path.parent.is_dir():
        raise ArgumentTypeError(f"there is no folder {path.parent}")
    return path


def _bars(spans: Spans) -> list[tuple[float, float]]:
    return [(lo - 0.5, hi - lo + 1) for lo, hi in spans.tolist()]


def _influence_curve(axes: Any, name: str, values: Floats, colour: str) -> None:
    visible = np.pad(values >= TINY, 1)
    alone = visible[1:-1] & ~visible[:-2] & ~visible[2:]  # a line cannot show these
    shown = np.where(visible[1:-1], values, np.nan)
    axes.semilogy(shown, ".-", markevery=alone.tolist(), ms=3, lw=1.2, color=colour, label=name)


def _lane(axes: Any, lane: int, spans: Spans, **style: Any) -> None:
    axes.broken_barh(_bars(spans), (lane - 0.35, 0.7), **style)


def _blind_lane(axes: Any, lane: int, blind: Spans, i: int, label: str) -> None:
    _lane(axes, lane, blind, color=BLIND_COLOUR, lw=0)
    for start, width in _bars(blind):
        if width > LABELLED_SHARE * i:
            axes.text(start + width / 2, lane, label, c="w", ha="center", va="center")


def _measured_lane(axes: Any, lane: int, measured: Measured, i: int) -> None:
    underflow = holds(measured.underflow, np.arange(i + 1))
    _blind_lane(axes, lane, runs((measured.values == 0.0) & ~underflow), i, "exactly 0")
    _lane(axes, lane, measured.underflow, fc="none", ec=f"C{lane}", hatch="////")


def _exact_lane(axes: Any, lane: int, exact: Spans, i: int) -> None:
    """A gap too narrow to see is filled, and an outline keeps 4 sinks in 1M visible."""
    slack = np.array([0, i // PIXELS])
    visible = union(exact + slack) - slack
    _blind_lane(axes, lane, complement(visible, i), i, "blind")
    _lane(axes, lane, visible, color=REACHED_COLOUR, lw=1.5)


def save_picture(path: Path, title: str, curves: Curves, i: int, sinks: int) -> None:
    """A lane for each stack: its measured zeros under its influence, or else its exact support."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    measurements = [measured for _, measured in curves.values() if measured]
    keys = [Patch(color=BLIND_COLOUR, label="blind")]
    if measurements:
        figure = Figure(figsize=(9, 4.2 + 0.2 * len(curves)), layout="constrained")
        top, lanes = figure.subplots(2, sharex=True, height_ratios=[14, len(curves)])
        top.set_ylabel("influence (norm of the Jacobian block)")
        top.grid(alpha=0.25)
    else:
        figure = Figure(figsize=(9, 1.4 + 0.4 * len(curves)), layout="constrained")
        top = lanes = figure.subplots()
        keys.append(Patch(color=REACHED_COLOUR, label="can reach it"))

    for lane, (name, (exact, measured)) in enumerate(curves.items()):
        if measured:
            _influence_curve(top, name, measured.values, f"C{lane}")
            _measured_lane(lanes, lane, measured, i)
        else:
            _exact_lane(lanes, lane, exact, i)
    if measurements and sinks:
        top.axvspan(-0.5, min(sinks, i + 1) - 0.5, color=SINK_COLOUR, label="sinks", zorder=0)
    if any(len(measured.underflow) for measured in measurements):
        keys.append(Patch(fc="none", ec=BLIND_COLOUR, hatch="////", label="underflow: not blind"))

    handles = top.get_legend_handles_labels()[0]
    figure.legend(handles=[*handles, *keys], loc="outside right upper", frameon=False)
    top.set_title(shorten(title, 80))
    lanes.set_yticks(range(len(curves)), list(curves))
    lanes.set(xlabel="input position", ylim=(len(curves) - 0.4, -0.6))
    figure.savefig(path, dpi=130)
