"""The flags' values, read into the question that they ask."""

import re
from argparse import Namespace
from dataclasses import dataclass

from ..core import stacks
from ..core.layers import Causal, Chunk, Full, Window
from ..core.limits import MAX_DEPTH, position_in, whole_number
from ..core.measure import check_options
from ..read.config import max_context, read_config
from ..read.text import parse
from .report import note

USUAL_LAYER, USUAL_CONTEXT = Window(8, sinks=4), 256  # the lesson's
UNSTATED_CONTEXT = 2**17  # for a config that advertises none


@dataclass(frozen=True)
class Question:
    stack: list[Causal]
    depths: list[int]
    n: int
    i: int
    names_a_decay: bool  # a config gives none, and nor does a bare `ssm`
    doubt: str  # what a band rests on, if the model has code that the reader has not seen
    unpriced: bool


def streamed(stack: list[Causal], w: int | None, sinks: int | None) -> list[Causal]:
    """The stack under --window and --sinks."""
    if w is not None:
        w = whole_number("--window", w)
        stack = [Window(w) if isinstance(layer, Full | Chunk) else layer for layer in stack]
        stack = stacks.with_windows(stack, w=w)
    if sinks is not None:
        stack = stacks.with_windows(stack, sinks=whole_number("--sinks", sinks, 0))
    if (w, sinks) != (None, None) and not any(layer.slides for layer in stack):
        flag = "--sinks without --window" if w is None else "--window"
        note(f"{flag} changes nothing: the stack has no window layer")
    return stack


def question(args: Namespace, depths: list[int] | None, usual: list[int]) -> Question:
    """`depths` is what the user asked for; `usual` applies to the built-in stack alone."""
    context, doubt, unpriced = args.context, "", False
    if args.config is not None:
        reading = read_config(args.config)
        stack, unpriced = reading.stack, reading.unpriced
        if context is None:
            context = max_context(reading.config) or UNSTATED_CONTEXT
        if reading.assumed:
            doubt = f"This band rests on an assumption. {reading.assumed}."
            if args.window and not any(reading.assumed in text for text in reading.notes):
                note(reading.assumed)  # it had no note, as the file's own stack has no band
    elif args.stack is not None:
        stack = parse(args.stack)
    else:
        depths = depths or usual
        stack = [USUAL_LAYER] * whole_number("a depth", max(depths), most=MAX_DEPTH)
    stack = streamed(stack, args.window, args.sinks)
    depths = [whole_number("a depth", depth, most=len(stack)) for depth in depths or [len(stack)]]
    n = stacks.check_context(stack, USUAL_CONTEXT if context is None else context)
    check_options(args.seed, args.rope)
    names_a_decay = bool(re.search(r"ssm\s*\([^)]*\d", args.stack or "", re.IGNORECASE))
    return Question(stack, depths, n, position_in(n, args.position), names_a_decay, doubt, unpriced)
