"""One global or linear-SSM layer closes the blind band. How strongly, and at what price?"""

import math
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ..core import plan
from ..core.exact import support
from ..core.intervals import Spans, gaps, size
from ..core.layers import SSM, TINY, Causal, Full
from ..read.text import intervals, show
from . import flags, plot, run
from .display import legend, power, strip, table

RESOLUTION = {"bfloat16": 2.0**-7, "float32": 2.0**-23}  # the gap between 1 and the next number
NO_KERNEL = {"ssm_kernel_min": None, "ssm_kernel": None}

Stacks = dict[str, list[Causal]]


def experiment(args: Namespace, report: run.Report) -> None:
    q = flags.question(args, None if args.depth is None else [args.depth], usual=[8])
    stack, ssm = q.stack[: q.depths[0]], SSM(args.decay)
    stacks: Stacks = {"none": stack, "full": [*stack, Full()], "ssm": [*stack, ssm]}
    measuring = run.worth_measuring(args, q, list(stacks.values()))
    supports = {key: support(x, q.n, q.i, report.progress) for key, x in stacks.items()}
    text, band = show(stack), gaps(supports["none"], q.i)
    report.data.update(context=q.n, position=q.i, stack=text, blind=band, added={})
    report.say(f"{text}, context {q.n:,}: output {q.i} is blind to {intervals(band)}.")
    report.say(*[q.doubt] * bool(q.doubt and len(band)))
    report.say(legend(q.i, measuring), "")

    # Put one more layer on top, and measure the influence of what was the band.
    curves, rows = {}, [["influence of the band", "least", "largest"]]
    for added, layers in stacks.items():
        name = "as it is" if added == "none" else f"+ {show(layers[-1:])}"
        exact, measured, facts = supports[added], None, None
        if measuring:
            measured = run.measure(args, q, report, name, layers)
        if measured and len(band):
            values = measured.within(band)
            ends = values.min(), values.max()
            facts = {"band_min": ends[0], "band_max": ends[1], "underflow": measured.underflow}
            faint = added != "none" and len(measured.underflow)
            rows += [[name, *("underflow" if faint and x < TINY else f"{x:.2e}" for x in ends)]]
        report.data["added"][added] = {"blind": gaps(exact, q.i), "measured": facts}
        curves[name] = exact, measured
        report.say(f"{name:<10} {strip(exact, q.i, measured)}")
    if rows[1:]:
        report.say("", *table(rows))

    report.data.update(kernel(report, ssm, band, q.i) if len(band) else NO_KERNEL)
    ways(report, stacks, q.n, q.i, size(band))
    if q.unpriced:
        run.note("the prices are too low: layers read as ssm or conv(1) also attend in this model")
    if args.plot:
        plot.draw(args.plot, f"Output {q.i} of {text}", curves, q.i, plan.sinks(stack))


def kernel(report: run.Report, ssm: SSM, band: Spans, i: int) -> dict[str, Any]:
    """The SSM answers an impulse at j with b·a^(i-j): never zero, soon negligible."""
    a, near, far = ssm.a, i - int(band[-1, 1]), i - int(band[0, 0])
    distances = sorted({near, (near + far) // 2, far})
    weights = [power(d * math.log10(a)) for d in distances]
    rows: list[list[object]] = [
        ["distance i - j", *distances],
        [f"the SSM's weight, {a}^(i-j)", *weights],
    ]
    report.say("", *table(rows))

    facts: dict[str, Any] = {"min_log10": far * math.log10(a), "underflow": a**far < TINY}
    for name, eps in RESOLUTION.items():
        lost = math.floor(math.log(eps, a)) + 1 if a < 1 else None
        needed = eps ** (1 / far)
        facts[name] = {"below_from": lost, "decay_needed": needed}
        if lost:
            scale = 10 ** (2 - math.floor(math.log10(1 - needed)))  # round up to 3 digits of 1 - a
            remedy = f"a >= {math.ceil(needed * scale) / scale} keeps this band above it"
            report.say(f"It is below {name}'s resolution from distance {lost:,}; {remedy}.")
    if a**far < RESOLUTION["float32"]:
        report.say(f"So with a = {a}, the far end of the band has a path that float32 rounds away.")
    return {"ssm_kernel_min": a**far, "ssm_kernel": facts}


def ways(report: run.Report, stacks: Stacks, n: int, i: int, width: int) -> None:
    """Each way to close the band, and its price."""
    stack = stacks["none"]
    (depth, settled), w = run.closing_depth(report, stack, i), plan.closing_window(stack, i)
    report.data.update(closing_depth=depth, closing_window=w, ways={})
    rows: list[list[object]] = [["way", "blind", "attention scores", "keys cached, peak"]]

    def offer(key: str, name: str, layers: list[Causal] | None, deep: int | None = None) -> None:
        if layers is None:
            report.data["ways"][key] = None
            rows.append([name, "-", "-", "-"])
        else:
            (scores, cached), peak = plan.price(layers, n, deep), plan.cached_peak(layers, n, deep)
            report.data["ways"][key] = {"scores": scores, "cached": cached, "cached_peak": peak}
            rows.append([name, width if key == "none" else 0, scores, peak])

    offer("none", "as it is", stack)
    if width:
        deeper = f"{depth:,} layers" if depth else "cannot work" if settled else "unknown"
        offer("depth", f"more depth: {deeper}", stack if depth else None, depth)
        wider = plan.resized(stack, w) if w else None
        offer("window", f"a wider window: {f'{w:,} keys' if w else 'cannot work'}", wider)
        offer("full", "one full layer", stacks["full"])
        offer("ssm", "one SSM layer", stacks["ssm"])
    offer("all_full", "full in every layer", [Full()] * len(stack))
    report.say("", *table(rows))
    if depth and not width:
        layer = f"Layer {depth} of {len(stack)}, {show([stack[depth - 1]])},"
        report.say("", f"Nothing is blind. {layer} is the first to connect the whole context.")


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(__doc__)
    about = "use the first L layers (8, or all of your own stack)"
    parser.add_argument("--depth", type=flags.number, metavar="L", help=about)
    parser.add_argument("--decay", type=float, default=0.9, metavar="A", help="the SSM's a (0.9)")
    return run.run(experiment, parser, argv)
