"""Which inputs can reach an output? The sinks and a cone. In between, the Jacobian is exactly 0."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..core import plan, stream
from ..core.exact import direct, formula, support
from ..core.intervals import gaps, size
from ..core.layers import MAX_CONTEXT, MAX_SCATTERED, SSM, Causal, Window, all_to_all, scattered
from ..read.text import intervals, show
from . import flags, plot, run
from .display import legend, profile, strip, table


def experiment(args: Namespace, report: run.Report) -> None:
    q = flags.question(args, args.depths and [*chain(*args.depths)], usual=[2, 4, 8, 12])
    text, stacks = show(q.stack), [q.stack[:depth] for depth in q.depths]
    measuring = run.worth_measuring(args, q, stacks)
    report.data.update(context=q.n, position=q.i, stack=text, depths=[])
    report.say(f"{text}, context {q.n:,}: which inputs can reach output {q.i}?")
    report.say(legend(q.i, measuring), "")

    curves = {}
    for stack in stacks:
        name, first = f"depth {len(stack)}", stack[0]

        # The exact route: push the set {i} back through the layers.
        exact = support(stack, q.n, q.i, report.progress)
        blind = gaps(exact, q.i)
        routes = f"{intervals(exact)} by the exact route"
        band = intervals(blind) + (f", width {size(blind):,}" if len(blind) else "")

        # The formula, where every layer is the same window with sinks.
        if isinstance(first, Window) and set(stack) == {Window(first.w, first.sinks)}:
            predicted = formula(first.w, first.sinks, len(stack), q.i)
            if not np.array_equal(predicted, exact):
                report.disputes.append(f"{name}: {intervals(predicted)} by formula, {routes}")
            routes = f"{intervals(predicted)} by formula"

        # The measurement: a real Jacobian.
        measured, facts, strength = None, None, list[str]()
        if measuring:
            measured = run.measure(args, q, report, name, stack)
            largest = measured.within(blind).max(initial=0.0)
            facts, strength = profile(measured, plan.sinks(stack))
            facts |= {"support": measured.support, "blind_max": largest}
            routes += f", {intervals(measured.support)} measured"
            band += f", largest influence {largest:.2e}" if len(blind) else ""

        curves[name] = exact, measured
        report.say(f"{name:<9} {strip(exact, q.i, measured)}")
        report.say(f"  support {routes}", f"  blind   {band}")
        report.say(*[f"  {q.doubt}"] * bool(q.doubt and len(blind)), *strength)
        sets = {"support": exact, "blind": blind, "direct": direct(stack, q.n, q.i)}
        replay = stream.replay(exact, plan.sinks(stack), q.i)
        report.data["depths"].append(
            {"depth": len(stack), **sets, "replay": replay, "measured": facts}
        )

    deepest = max(report.data["depths"], key=lambda row: row["depth"])
    outlook(report, q.stack[: deepest["depth"]], q.i, q.n, deepest)
    if args.token is not None:
        follow(report, q.stack[: deepest["depth"]], args.token)
    if args.plot:
        plot.draw(args.plot, f"Output {q.i} of {text}", curves, q.i, plan.sinks(q.stack))


def outlook(report: run.Report, stack: list[Causal], i: int, n: int, row: dict[str, Any]) -> None:
    """Hold the depth and lengthen the context; then hold the context and add depth."""
    near, reached = direct([x for x in stack if not isinstance(x, SSM)], n, i), size(row["support"])
    how = "through a recurrent state" if SSM in map(type, stack) else "by relay"
    rest = f", and {reached - size(near):,} more positions {how}" * (reached > size(near))
    report.say("", f"At depth {len(stack)}, output {i} reads {intervals(near)} directly{rest}.")
    if row["replay"] + plan.sinks(stack) <= i:
        kept = "the sinks and " * bool(plan.sinks(stack))
        report.say(f"To recompute it exactly, replay {kept}the latest {row['replay']:,} tokens.")

    limit = MAX_SCATTERED // 16 if scattered(stack) else MAX_CONTEXT
    widths = {
        m: m - size(support(stack, m, m - 1, report.progress))
        for m in (n, 4 * n, 16 * n)
        if m <= limit
    }
    report.data["growth"] = [{"context": m, "width": width} for m, width in widths.items()]
    if all_to_all(stack):
        report.data["first_blind_context"] = None
        report.say("Nothing is blind at any context: a full or SSM layer reads the whole past.")
    elif widths:
        report.say(*table([["  context", *widths], ["  blind positions", *widths.values()]]))
    if not all_to_all(stack) and not scattered(stack):
        start = report.data["first_blind_context"] = plan.horizon(stack) + 2
        here = "Nothing is blind here. " if reached > i else ""
        report.say(f"{here}A band appears from context {start:,} on.")

    depth, settled = run.closing_depth(report, stack, i)
    report.data["closing_depth"] = depth
    if reached <= i and settled:
        fate = f"vanishes at depth {depth:,}" if depth else "stays at every depth"
        report.say(f"At context {n:,} the band {fate}; closure.py shows what closing it costs.")


def follow(report: run.Report, stack: list[Causal], token: int) -> None:
    lost = report.data["lost_at"] = stream.lost_at(stack, token)
    if lost is None:
        report.say(f"Token {token:,} is never lost: it can reach every later output.")
    else:
        again = "a dilation may bring it back" if stream.dilated(stack) else "so is every later one"
        report.say(f"Token {token:,} is lost at {lost:,}: that output is blind to it; {again}.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(__doc__)
    about = "look at the first L layers (2 4 8 12, or all of your own stack)"
    parser.add_argument("--depths", type=flags.numbers, nargs="+", metavar="L", help=about)
    about = "say which output is the first to be blind to input J"
    parser.add_argument("--token", type=flags.number, metavar="J", help=about)
    return run.run(experiment, parser, argv)
