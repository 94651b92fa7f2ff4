"""One global or linear-SSM layer closes the blind band. How strongly, and at what price?"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ..core import plan, stacks
from ..core.intervals import Spans, complement, size
from ..core.layers import SSM, TINY, Causal, Full
from ..core.measure import Measured
from ..describe import spans_text, stack_text
from . import decay, flags, plot
from .display import legend, strip, table
from .measuring import Curves, curves_of
from .question import Question, question
from .report import Report, note, run

Topped = dict[str, list[Causal]]  # the stack with no layer, a full layer or an SSM on top
Bill = dict[str, int]  # a way that cannot work has none


def experiment(args: Namespace, report: Report) -> None:
    q = question(args, None if args.depth is None else [args.depth], usual=[8])
    stack, ssm = q.stack[: q.depths[0]], SSM() if args.decay is None else SSM(args.decay)
    topped: Topped = {"none": stack, "full": [*stack, Full()], "ssm": [*stack, ssm]}
    names = {"none": "as it is", "full": "+ full", "ssm": f"+ {stack_text([ssm])}"}
    curves = curves_of({names[top]: layers for top, layers in topped.items()}, args, q, report)
    text, band = stack_text(stack), complement(curves[names["none"]][0], q.i)

    added = {top: added_fields(*curves[names[top]], band, q.i) for top in topped}
    report.data.update(context=q.n, position=q.i, stack=text, blind=band, added=added)
    report.data.update(decay.kernel_fields(ssm.a, band, q.i))

    report.say(f"{text}, context {q.n:,}: output {q.i} is blind to {spans_text(band)}.")
    if len(band):
        say_band(report, q, curves, band)
        if args.decay is not None:
            report.say("", *decay.kernel_lines(ssm.a, band, q.i))
    elif args.decay is not None:
        note(f"--decay is ignored, as no SSM need be added. For the stack's, write ssm({ssm.a})")
    decay.own_state(report, q, stack)
    compare_ways(report, q, topped, size(band))
    if len(band) and args.decay is None:
        report.say("", "An SSM's state is not priced. Its path fades: --decay A shows how fast.")
    if args.plot:
        plot.save_picture(args.plot, f"Output {q.i} of {text}", curves, q.i, stacks.sinks(stack))


def say_band(report: Report, q: Question, curves: Curves, band: Spans) -> None:
    """Where it lies. If it was measured, also how much influence each top layer gives it."""
    exact, as_it_is = next(iter(curves.values()))
    if q.doubt:
        report.say(q.doubt)
    report.say(legend(q.i, measured=as_it_is is not None), "")
    if not as_it_is:
        report.say(strip(exact, q.i, None))
        return
    rows = [["influence of the band", "least", "largest"]]
    for name, (exact, measured) in curves.items():
        report.say(f"{name:<10} {strip(exact, q.i, measured)}")
        if measured:
            ends = measured.within(band).min(), measured.within(band).max()
            fades = measured is not as_it_is and len(measured.underflow) > 0
            rows.append([name, *("underflow" if fades and x < TINY else f"{x:.2e}" for x in ends)])
    report.say("", *table(rows))


def added_fields(exact: Spans, measured: Measured | None, band: Spans, i: int) -> dict[str, Any]:
    on_band = None
    if measured and len(band):
        values, underflow = measured.within(band), measured.underflow
        on_band = {"band_min": values.min(), "band_max": values.max(), "underflow": underflow}
    return {"blind": complement(exact, i), "measured": on_band}


def search_depth(report: Report, stack: Sequence[Causal], i: int) -> tuple[int | None, bool]:
    """The closing depth, and whether the search came to an answer."""
    report.progress.step = "searching for the closing depth"
    try:
        return plan.closing_depth(stack, i), True
    except plan.Unsettled:
        note("the closing depth is unknown: these chunk sizes took the search past its limit")
        return None, False


def compare_ways(report: Report, q: Question, topped: Topped, width: int) -> None:
    """Each way to close a band of that width, and its price."""
    stack = topped["none"]
    depth, settled = search_depth(report, stack, q.i)
    w = plan.closing_window(stack, q.i)
    report.data.update(closing_depth=depth, closing_window=w)

    ways: dict[str, tuple[str, Bill | None]] = {"none": ("as it is", bill(stack, q.n))}
    if width:
        ways["depth"] = f"more depth: {'cannot work' if settled else 'unknown'}", None
        if depth:
            ways["depth"] = f"more depth: {depth:,} layers", bill(stack, q.n, depth)
        ways["window"] = "a wider window: cannot work", None
        if w:
            wider = stacks.with_windows(stack, w=w)
            ways["window"] = f"a wider window: {w:,} keys", bill(wider, q.n)
        ways["full"] = "one full layer", bill(topped["full"], q.n)
        ways["ssm"] = "one SSM layer", bill(topped["ssm"], q.n)
    ways["all_full"] = "full in every layer", bill([Full()] * len(stack), q.n)
    report.data["ways"] = {key: own for key, (_, own) in ways.items()}

    rows: list[list[object]] = [["way", "blind", "attention scores", "keys cached, peak"]]
    for key, (name, own) in ways.items():
        blind = width if key == "none" else 0
        cells = [blind, own["scores"], own["cached_peak"]] if own else ["-"] * 3
        rows.append([name, *cells])
    report.say("", *table(rows))
    if depth and not width:
        layer = f"Layer {depth} of {len(stack)}, {stack_text([stack[depth - 1]])},"
        report.say("", f"Nothing is blind. {layer} is the first to reach all of [0, {q.i}].")
    if q.unpriced:
        note("the prices are too low: layers read as ssm or conv(1) also attend in this model")


def bill(stack: list[Causal], n: int, depth: int | None = None) -> Bill:
    """The price of the stack, cycled to that many layers."""
    scores, cached = plan.price(stack, n, depth)
    return {"scores": scores, "cached": cached, "cached_peak": plan.cached_peak(stack, n, depth)}


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(__doc__)
    about = "use the first L layers (8, or all of your own stack)"
    parser.add_argument("--depth", type=flags.number, metavar="L", help=about)
    about = "give the added SSM this decay a (0.9), and show how fast its path fades"
    parser.add_argument("--decay", type=float, metavar="A", help=about)
    return run(experiment, parser, argv)
