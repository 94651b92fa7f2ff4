"""Which inputs can reach an output? The sinks and a cone. In between, the Jacobian is exactly 0."""

from argparse import Namespace
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from ..core import plan
from ..core.exact import direct, formula, support
from ..core.intervals import gaps, size
from ..core.layers import MAX_CONTEXT, MAX_SCATTERED, Causal, Window, all_to_all, scattered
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
        report.say(f"  support {routes}", f"  blind   {band}", *strength)
        sets = {"support": exact, "blind": blind, "direct": direct(stack, q.n, q.i)}
        report.data["depths"].append({"depth": len(stack), **sets, "measured": facts})

    deepest = max(report.data["depths"], key=lambda row: row["depth"])
    outlook(report, q.stack[: deepest["depth"]], q.i, q.n, deepest)
    if args.plot:
        plot.draw(args.plot, f"Output {q.i} of {text}", curves, q.i, plan.sinks(q.stack))


def outlook(report: run.Report, stack: list[Causal], i: int, n: int, row: dict[str, Any]) -> None:
    """Hold the depth and lengthen the context; then hold the context and add depth."""
    near, reached = row["direct"], size(row["support"])
    relayed = f"{reached - size(near):,} more positions by relay"
    report.say(
        "", f"At depth {len(stack)}, output {i} reads {intervals(near)} directly, {relayed}."
    )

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


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(__doc__)
    about = "look at the first L layers (2 4 8 12, or all of your own stack)"
    parser.add_argument("--depths", type=flags.numbers, nargs="+", metavar="L", help=about)
    return run.run(experiment, parser, argv)
