"""The flags' values, read into the question that they ask."""

import re
import shlex
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

from ..core import stacks
from ..core.layers import Causal, Window
from ..core.limits import MAX_DEPTH, whole_number
from ..core.measure import check_options
from ..read.config import max_context, read_config
from ..read.loading import Advice, gguf_call
from ..read.text import parse
from . import plot
from .report import note

USUAL_LAYER, USUAL_CONTEXT = Window(8, sinks=4), 256  # the lesson's
UNSTATED_CONTEXT = 2**17  # for a config that advertises none


def _download(name: str) -> str:
    return f'use --config "$(hf download {name} config.json --quiet)"'


def _convert(path: Path) -> str:
    code = f"import transformers; {gguf_call(path)}.to_json_file('gguf.json')"
    quoted = shlex.quote(code.replace("'", '"') if "'" not in str(path) else code)
    return f"run python -c {quoted} and then use --config gguf.json"


IN_A_SHELL = Advice(
    no_rule="describe the layers with --stack instead",
    two_sided="the commands take only causal models",
    model_name=_download,
    gguf_file=_convert,
)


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
        stack = stacks.windowed(stack, whole_number("--window", w))
    if sinks is not None:
        stack = stacks.with_sinks(stack, whole_number("--sinks", sinks, 0))
    if (w, sinks) != (None, None) and not any(layer.slides for layer in stack):
        flag = "--sinks without --window" if w is None else "--window"
        note(f"{flag} changes nothing: the stack has no window layer")
    return stack


def question(args: Namespace, depths: list[int] | None, usual: list[int]) -> Question:
    """`depths` is what the user asked for; `usual` applies to the built-in stack alone."""
    context, doubt, unpriced = args.context, "", False
    if args.config is not None:
        reading = read_config(args.config, IN_A_SHELL)
        stack, unpriced = reading.stack, reading.unpriced
        if context is None:
            context = max_context(reading.config) or UNSTATED_CONTEXT
        if reading.assumed:
            doubt = f"This band rests on an assumption. {reading.assumed}."
        if args.window and not any(reading.assumed in text for text in ["", *reading.notes]):
            note(reading.assumed)  # it had no note, as the file's own stack has no band
    elif args.stack is not None:
        stack = parse(args.stack)
    else:
        depths = depths or usual
        stack = [USUAL_LAYER] * whole_number("a depth", max(depths), most=MAX_DEPTH)
    stack = streamed(stack, args.window, args.sinks)
    depths = [whole_number("a depth", depth, most=len(stack)) for depth in depths or [len(stack)]]
    context = USUAL_CONTEXT if context is None else context
    n, i = stacks.context_and_position(stack, context, args.position)
    check_options(args.seed, args.rope)
    if args.plot:
        plot.check_path(args.plot)
    names_a_decay = bool(re.search(r"ssm\s*\([^)]*\d", args.stack or "", re.IGNORECASE))
    return Question(
        stack, depths, n, i, names_a_decay=names_a_decay, doubt=doubt, unpriced=unpriced
    )
