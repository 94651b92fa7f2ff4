"""What a command prints: its lines or its JSON, progress, notes, and the exit status."""

import json
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..progress import Progress, to_stderr

FINE, ROUTES_DISAGREE, NO_ANSWER, INTERRUPTED = 0, 1, 2, 130


def to_stdout(text: str) -> None:
    try:
        print(text, flush=True)
    except OSError as error:
        sys.stdout = None  # or Python would try again at exit
        if not isinstance(error, BrokenPipeError):  # as under `| head`
            raise


def note(text: str) -> None:
    warnings.warn(text, stacklevel=2)


@dataclass
class Report:
    """What an experiment finds, as it finds it."""

    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    disputes: list[str] = field(default_factory=list)
    progress: Progress = field(default_factory=lambda: Progress("following the sets"))

    def say(self, *lines: str) -> None:
        self.lines += lines


def run(
    experiment: Callable[[Namespace, Report], None],
    parser: ArgumentParser,
    argv: Sequence[str] | None,
) -> int:
    report = Report()
    try:
        with warnings.catch_warnings(record=True) as caught, report.progress.shown():
            warnings.simplefilter("always", UserWarning)
            args = parser.parse_args(argv)
            experiment(args, report)
        notes = [str(warning.message) for warning in caught]
        if args.json:
            data = {**report.data, "notes": notes, "disagreements": report.disputes}
            to_stdout(json.dumps(data, default=lambda array: array.tolist()))
        else:
            to_stdout("\n".join(report.lines))
    except Exception as error:  # Python's own status for these is 1, which is taken
        kind = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__} "
        to_stderr(f"error: {kind}{' '.join(str(error).split())}\n")
        return NO_ANSWER
    except KeyboardInterrupt:
        return INTERRUPTED
    for text in notes:
        to_stderr(f"note: {text}\n")
    for text in report.disputes:
        to_stderr(f"routes disagree: {text}\n")
    return ROUTES_DISAGREE if report.disputes else FINE
