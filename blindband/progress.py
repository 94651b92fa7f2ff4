"""What a long run is doing, on a terminal."""

import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

Item = TypeVar("Item")
PATIENCE = 2.0  # seconds before progress shows, and between its updates


def to_stderr(text: str) -> None:
    """If it is closed or full, there is nowhere left to say so."""
    try:
        if sys.stderr:
            print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        sys.stderr = None


@dataclass
class Progress:
    step: str = ""

    def counting(self, what: str, items: Collection[Item]) -> Iterator[Item]:
        for done, item in enumerate(items):
            self.step = f"{what} {done + 1} of {len(items)}"
            yield item

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Keep the step and the time on one line of stderr, and clear it at the end."""
        done, start = threading.Event(), time.monotonic()

        def show() -> None:
            line = ""
            while not done.wait(PATIENCE) and sys.stderr and sys.stderr.isatty():
                line = f"{self.step} ({time.monotonic() - start:.0f} s)".ljust(len(line))
                to_stderr(f"\r{line}")
            if line:
                to_stderr(f"\r{' ' * len(line)}\r")

        clock = threading.Thread(target=show)
        clock.start()
        try:
            yield
        finally:
            done.set()
            clock.join()
