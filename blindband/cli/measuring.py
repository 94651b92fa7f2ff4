"""Each stack's exact support, and its Jacobian where that is asked for or quick."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from ..core import cost
from ..core.exact import support
from ..core.intervals import Spans
from ..core.layers import Causal
from ..core.measure import Measured, measure
from ..describe import spans_text
from .question import Question
from .report import Report, note

Curves = dict[str, tuple[Spans, Measured | None]]  # by name: the support, and any measurement

# Query-key pairs that are measured without --measure.
UNASKED = 2e8  # a second or two
FOR_A_PLOT = 3e9  # half a minute


def _worth_measuring(args: Namespace, q: Question, stacks: Sequence[Sequence[Causal]]) -> bool:
    if args.measure is False:
        return False
    budget = FOR_A_PLOT if args.plot else UNASKED
    if not args.measure and not cost.affordable(stacks, q.n, q.i, budget):
        if args.plot or args.seed or args.rope:  # these ask about it, and other flags do not
            note("the Jacobian was skipped as too slow; the sets are exact (--measure computes it)")
        return False
    for stack in stacks:
        cost.check_size(stack, q.n, q.i)
    if args.config:
        note("measured on a stand-in with this model's layer pattern and random weights")
    return True


def curves_of(
    stacks: Mapping[str, Sequence[Causal]], args: Namespace, q: Question, report: Report
) -> Curves:
    measuring = _worth_measuring(args, q, list(stacks.values()))
    curves: Curves = {}
    for name, stack in stacks.items():
        report.progress.step = name
        measured = measure(stack, q.n, q.i, args.seed, args.rope) if measuring else None
        if measured and len(disputed := measured.disputed):
            report.disputes.append(f"{name}: Jacobian and exact route, {spans_text(disputed)}")
        curves[name] = support(stack, q.n, q.i), measured
    return curves
