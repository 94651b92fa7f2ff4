"""The flags that both scripts share, read into the question that they ask."""

import argparse
import os
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from ..core import model, plan
from ..core.layers import MAX_DEPTH, Causal, Chunk, Full, Window, checked, whole
from ..read import config, text
from . import plot


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


class Once(argparse.Action):
    """Store a flag's value, and never drop an earlier one in silence."""

    given = False

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if self.given and self.dest in ("stack", "config"):
            parser.error(f"{flag} is given twice; one run looks at one stack")
        if self.given:
            warnings.warn(f"{flag} is given twice: the last one counts", stacklevel=1)
        self.given = True
        setattr(args, self.dest, value)


def number(typed: str) -> int:
    try:
        return text.number(typed)
    except ValueError as error:
        raise argparse.ArgumentTypeError(error) from None


def numbers(typed: str) -> list[int]:
    if re.search(r"\d,\d{3}", typed):
        raise argparse.ArgumentTypeError(f"{typed!r:.40} is one number or two; use spaces alone")
    return [number(part) for part in typed.replace(",", " ").split() or [typed]]


def path(typed: str) -> Path:
    return Path(os.path.expanduser(typed))


def parser(description: str | None) -> Parser:
    flags = Parser(description=description, allow_abbrev=False)
    flags._negative_number_matcher = re.compile(r"-\.?\d")  # -4k is a value, not a flag
    flags.register("action", None, Once)
    add, source = flags.add_argument, flags.add_mutually_exclusive_group().add_argument
    source("--stack", metavar="TEXT", help="your own layers, as in '(window(1024)*5, full)*10'")
    source("--config", metavar="PATH", help="a model's config.json, or its folder")
    add("--context", type=number, metavar="N", help="as 4096, 128k or 1M (256, or the config's)")
    add("--position", type=number, default=-1, metavar="I", help="the output looked at (-1)")
    add("--window", type=number, metavar="W", help="makes each attention layer a window of W (8)")
    add("--sinks", type=number, metavar="S", help="gives each window S sink tokens (4)")
    add("--measure", action=argparse.BooleanOptionalAction, help="compute the Jacobian (if quick)")
    add("--seed", type=number, default=0, metavar="N", help="for the weights and inputs (0)")
    add("--rope", type=float, metavar="SCALE", help="rotate q and k, at positions / SCALE")
    add("--plot", type=path, metavar="FILE", help="draw the result; needs matplotlib")
    add("--json", action="store_true", help="print one JSON object")
    return flags


@dataclass(frozen=True)
class Question:
    stack: list[Causal]
    depths: list[int]
    n: int
    i: int
    doubt: str  # what a band rests on, if the config's family is unknown
    unpriced: bool


def streamed(stack: Sequence[Causal], w: int | None, sinks: int | None) -> list[Causal]:
    """The stack under --window and --sinks."""
    if w is not None:
        whole("--window", w)
        stack = plan.resized([Window(w) if isinstance(x, Full | Chunk) else x for x in stack], w)
    if sinks is not None:
        whole("--sinks", sinks, 0)
        stack = [replace(x, sinks=sinks) if isinstance(x, Window) else x for x in stack]
    if (w, sinks) != (None, None) and not any(isinstance(x, Window) for x in stack):
        flag = "--sinks without --window" if w is None else "--window"
        warnings.warn(f"{flag} changes nothing: the stack has no window layer", stacklevel=1)
    return list(stack)


def question(args: argparse.Namespace, depths: list[int] | None, usual: list[int]) -> Question:
    """`depths` is what the user asked for; `usual` applies to the built-in stack alone."""
    n, reading = 256, config.Reading([])
    if args.config is not None:
        file = config.load(args.config)
        stack = (reading := config.read(file)).stack
        n = args.context or config.max_context(file) or 2**17
    elif args.stack is not None:
        stack = text.parse(args.stack)
    else:
        depths = depths or usual
        stack = [Window(8, sinks=4)] * whole("a depth", max(depths), most=MAX_DEPTH)
    stack = streamed(stack, args.window, args.sinks)
    depths = [whole("a depth", depth, most=len(stack)) for depth in depths or [len(stack)]]
    _, n, i = checked(stack, n if args.context is None else args.context, args.position)
    model.check_options(args.seed, args.rope)
    if args.plot:
        plot.check(args.plot)
    doubt = reading.assumed and f"This band rests on an assumption. {reading.assumed}."
    return Question(stack, depths, n, i, doubt, reading.unpriced)
