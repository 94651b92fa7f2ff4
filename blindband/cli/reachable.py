"""Which inputs can reach an output? The sinks and a cone. In between, the Jacobian is exactly 0."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ..core import lifetime, plan, stacks
from ..core.exact import direct, formula, support
from ..core.intervals import Spans, complement, size
from ..core.layers import Causal, Window
from ..core.limits import MAX_CONTEXT, MAX_SCATTERED
from ..core.measure import Measured, distance_99
from ..describe import counted, spans_text, stack_text
from . import decay, flags, plot
from .display import legend, profile, sink_share, strip, table
from .measuring import curves_of
from .question import Question, question
from .report import Report, run
from .ways import search_depth

GROWTH = (1, 4, 16)  # the band's width is shown at these multiples of the context
QUICK_IF_SCATTERED = MAX_SCATTERED // 16  # a longer context would hold up the answer


def experiment(args: Namespace, report: Report) -> None:
    depths = list(chain(*args.depths)) if args.depths else None
    q = question(args, depths, usual=[2, 4, 8, 12])
    deepest = q.stack[: max(q.depths)]
    # This can be refused, so it comes before anything slow.
    lost = None if args.token is None else lifetime.lost_at(deepest, args.token)
    prefixes = {f"depth {depth}": q.stack[:depth] for depth in q.depths}
    curves = curves_of(prefixes, args, q, report)
    text = stack_text(q.stack)
    report.data.update(context=q.n, position=q.i, stack=text, depths=[])
    report.say(f"{text}, context {q.n:,}: which inputs can reach output {q.i}?")
    report.say(legend(q.i, measured=any(measured for _, measured in curves.values())), "")

    for depth in q.depths:
        stack, (exact, measured) = q.stack[:depth], curves[f"depth {depth}"]
        say_depth(report, q, stack, exact, measured)
        report.data["depths"].append(depth_fields(q, stack, exact, measured))

    exact, _ = curves[f"depth {len(deepest)}"]
    say_how_it_reads(report, q, deepest, exact)
    say_longer_contexts(report, q, deepest, exact)
    say_more_depth(report, q, deepest, exact)
    decay.own_state(report, q, deepest)
    if args.token is not None:
        report.data["lost_at"] = lost
        report.say(fate_of_token(deepest, args.token, lost))
    if args.plot:
        plot.save_picture(args.plot, f"Output {q.i} of {text}", curves, q.i, stacks.sinks(q.stack))


def by_formula(stack: list[Causal], i: int) -> Spans | None:
    """The formula's support, if every layer is the same window with sinks."""
    w, sinks = stack[0].extent, stack[0].sinks
    if w and not stacks.scattered(stack) and set(stack) == {Window(w, sinks)}:
        return formula(w, sinks, len(stack), i)
    return None


def say_depth(
    report: Report, q: Question, stack: list[Causal], exact: Spans, measured: Measured | None
) -> None:
    """The support by each route that applies, and the band."""
    name, blind = f"depth {len(stack)}", complement(exact, q.i)
    routes = f"{spans_text(exact)} by the exact route"
    if (predicted := by_formula(stack, q.i)) is not None:
        if not np.array_equal(predicted, exact):
            report.disputes.append(f"{name}: {spans_text(predicted)} by formula, {routes}")
        routes = f"{spans_text(predicted)} by formula"
    if measured:
        routes += f", {spans_text(measured.support)} measured"
    band = spans_text(blind)
    if len(blind):
        band += f", width {size(blind):,}"
    if len(blind) and measured:
        band += f", largest influence {measured.within(blind).max():.2e}"

    picture = strip(exact, q.i, measured)
    is_shown = any(line.endswith(picture) for line in report.lines)  # for another depth
    report.say(name if is_shown else f"{name:<9} {picture}")
    report.say(f"  support {routes}", f"  blind   {band}")
    if q.doubt and len(blind):
        report.say(f"  {q.doubt}")
    if measured:
        report.say(*profile(measured, stacks.sinks(stack)))


def depth_fields(
    q: Question, stack: list[Causal], exact: Spans, measured: Measured | None
) -> dict[str, Any]:
    blind, sinks = complement(exact, q.i), stacks.sinks(stack)
    fields = {
        "depth": len(stack),
        "support": exact,
        "blind": blind,
        "direct": direct(stack, q.n, q.i),
        "replay": lifetime.replay(exact, sinks, q.i),
        "measured": None,
    }
    if measured:
        fields["measured"] = {
            "underflow": measured.underflow,
            "peak": measured.values.argmax(),
            "sink_share": sink_share(measured, sinks),
            "distance_99": distance_99(measured.values, sinks),
            "support": measured.support,
            "blind_max": measured.within(blind).max(initial=0.0),
        }
    return fields


def say_how_it_reads(report: Report, q: Question, stack: list[Causal], exact: Spans) -> None:
    """What is read directly, what by relay, and what recomputing the output takes."""
    stateless = [layer for layer in q.attending.caching[: len(stack)] if not layer.recurrent]
    near = direct(stateless, q.n, q.i)
    line = f"At depth {len(stack)}, output {q.i} reads {spans_text(near)} directly"
    if more := size(exact) - size(near):
        relayed = size(support(stateless, q.n, q.i))
        how = "by relay" if relayed == size(exact) else "through a recurrent state"
        line += f", and {counted(more, 'more position')} {how}"
    report.say("", f"{line}.")

    sinks = stacks.sinks(stack)
    replay = lifetime.replay(exact, sinks, q.i)
    if replay + sinks <= q.i:
        kept = "the sinks and " if sinks else ""
        report.say(f"To recompute it exactly, replay {kept}the latest {counted(replay, 'token')}.")


def say_longer_contexts(report: Report, q: Question, stack: list[Causal], exact: Spans) -> None:
    """Hold the depth, and lengthen the context."""
    limit = QUICK_IF_SCATTERED if stacks.scattered(stack) else MAX_CONTEXT
    contexts = [times * q.n for times in GROWTH if times * q.n <= limit]
    widths = {n: n - size(support(stack, n, n - 1)) for n in contexts}
    report.data["growth"] = [{"context": n, "width": width} for n, width in widths.items()]
    if stacks.all_to_all(stack):
        report.data["first_blind_context"] = None
        report.say("Nothing is blind at any context: a full or SSM layer reads the whole past.")
        return
    if widths:
        report.say(*table([["  context", *widths], ["  blind positions", *widths.values()]]))
    if not stacks.scattered(stack):
        first_blind_output = plan.horizon(stack) + 1
        start = report.data["first_blind_context"] = first_blind_output + 1
        here = "Nothing is blind here. " if size(exact) > q.i else ""
        report.say(f"{here}A band appears from context {start:,} on.")
    if q.doubt and size(exact) > q.i:  # else it stands beside the band above
        report.say(q.doubt)


def say_more_depth(report: Report, q: Question, stack: list[Causal], exact: Spans) -> None:
    """Hold the context, and add depth."""
    depth, settled = search_depth(report, stack, q.i)
    report.data["closing_depth"] = depth
    if size(exact) <= q.i and settled:
        fate = f"vanishes at depth {depth:,}" if depth else "stays at every depth"
        installed = Path(sys.argv[0]).name.startswith("blindband")
        closure = "blindband-closure" if installed else "closure.py"
        report.say(f"At context {q.n:,} the band {fate}; {closure} shows what closing it costs.")


def fate_of_token(stack: list[Causal], token: int, lost: int | None) -> str:
    if lost is None:
        return f"Token {token:,} is never lost: it can reach every later output."
    again = "a dilation may bring it back" if stacks.dilated(stack) else "so is every later one"
    return f"Token {token:,} is lost at {lost:,}: that output is blind to it; {again}."


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(__doc__)
    about = "look at the first L layers (2 4 8 12, or all of your own stack)"
    parser.add_argument("--depths", type=flags.numbers, nargs="+", metavar="L", help=about)
    about = "say which output is the first to be blind to input J"
    parser.add_argument("--token", type=flags.number, metavar="J", help=about)
    return run(experiment, parser, argv)
