"""One global or linear-SSM layer closes the blind band. How strongly, and at what price?"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from ..core import stacks
from ..core.intervals import Spans, complement, size
from ..core.layers import SSM, TINY, Causal, Full
from ..core.measure import Measured
from ..describe import spans_text, stack_text
from . import decay, flags, plot
from .display import legend, strip, table
from .measuring import Curves, curves_of
from .question import Question, question
from .report import Report, note, run
from .ways import compare_ways

Topped = dict[str, list[Causal]]  # the stack with no layer, a full layer or an SSM on top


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
            report.say("", *decay.kernel_lines(topped["ssm"], band, q.i))
    elif args.decay is not None:
        note(f"--decay is ignored, as no SSM need be added. For the stack's, write ssm({ssm.a})")
    decay.own_state(report, q, stack)
    compare_ways(report, q, stack, size(band))
    if len(band) and args.decay is None:
        report.say("An SSM's state is not priced. --decay A shows how fast its path fades.")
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


def main(argv: Sequence[str] | None = None) -> int:
    parser = flags.parser(__doc__)
    about = "use the first L layers (8, or all of your own stack)"
    parser.add_argument("--depth", type=flags.number, metavar="L", help=about)
    about = "give the added SSM this decay a (0.9), and show how fast its path fades"
    parser.add_argument("--decay", type=float, metavar="A", help=about)
    return run(experiment, parser, argv)
