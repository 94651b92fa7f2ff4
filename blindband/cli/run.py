"""Running a command: when to measure, progress, notes, JSON and the exit status."""

import json
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core import model, plan
from ..core.layers import Causal
from ..core.measure import Measured, affordable, judged
from ..read.text import intervals
from .flags import Parser, Question

PATIENCE = 2.0  # seconds before progress shows
UNASKED, FOR_A_PLOT = 2e8, 3e9  # pairs measured without --measure: a second or two; half a minute


def tell(text: str) -> None:
    """Write to stderr. If it is closed or full, there is nowhere left to say so."""
    try:
        if sys.stderr:
            print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        sys.stderr = None  # or Python would try again at exit


@dataclass
class Report:
    """What an experiment finds, as it finds it."""

    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    disputes: list[str] = field(default_factory=list)
    start: float = field(default_factory=time.monotonic)
    shown: str = ""

    def say(self, *lines: str) -> None:
        self.lines += lines

    def progress(self, step: str) -> None:
        """On a terminal, keep the status of a long run on one line of stderr. "" clears it."""
        seconds = time.monotonic() - self.start
        line = step and f"{step} ({seconds:.0f} s)"
        if seconds >= PATIENCE and line != self.shown and sys.stderr and sys.stderr.isatty():
            tell(f"\r{line:{len(self.shown)}}\r")
            self.shown = line


def note(text: str) -> None:
    warnings.warn(text, stacklevel=2)


def worth_measuring(args: Namespace, q: Question, stacks: Sequence[Sequence[Causal]]) -> bool:
    if args.measure is False:
        return False
    if not args.measure and not affordable(stacks, q.n, q.i, FOR_A_PLOT if args.plot else UNASKED):
        note("the Jacobian was skipped as too slow; the sets are exact (--measure computes it)")
        return False
    for stack in stacks:
        model.check_size(stack, q.n)
    if args.config:
        note("measured on a stand-in with this model's layer pattern and random weights")
    return True


def measure(
    args: Namespace, q: Question, report: Report, name: str, stack: Sequence[Causal]
) -> Measured:
    """Compute the Jacobian, and hold it against the exact route."""
    x, weights = model.draw(len(stack), q.n, args.seed)
    found = model.gradients(
        stack, x, weights, q.i, args.rope, lambda step: report.progress(f"{name}: {step}")
    )
    measured = judged((model.frobenius(q.n, *level) for level in found), stack, q.n, q.i)
    if len(measured.disputed):
        report.disputes.append(f"{name}: Jacobian and exact route, {intervals(measured.disputed)}")
    return measured


def closing_depth(report: Report, stack: Sequence[Causal], i: int) -> tuple[int | None, bool]:
    """The closing depth, and whether the search came to an answer."""
    report.progress("searching for the closing depth")
    try:
        return plan.closing_depth(stack, i), True
    except plan.Unsettled:
        note("the closing depth is unknown: these chunk sizes took the search past its limit")
        return None, False


def show(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        sys.stdout = None  # or Python would try again at exit
        if not isinstance(error, BrokenPipeError):  # as under `| head`
            raise


def run(
    experiment: Callable[[Namespace, Report], None], parser: Parser, argv: Sequence[str] | None
) -> int:
    """Exit status 0 is fine, 1 means that the routes disagree, and 2 that there is no answer."""
    report = Report()
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            args = parser.parse_args(argv)
            try:
                experiment(args, report)
            finally:
                report.progress("")
        notes = [str(warning.message) for warning in caught]
        data = {**report.data, "notes": notes, "disagreements": report.disputes}
        show(
            json.dumps(data, default=lambda x: x.tolist()) if args.json else "\n".join(report.lines)
        )
    except Exception as error:  # Python's own status for these is 1, which is taken
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__} "
        tell(f"error: {kind}{' '.join(str(error).split())}\n")
        return 2
    except KeyboardInterrupt:
        return 130
    for line in [f"note: {x}" for x in notes] + [f"routes disagree: {x}" for x in report.disputes]:
        tell(f"{line}\n")
    return 1 if report.disputes else 0
