"""Whether a command measures the Jacobian, and doing so."""

from argparse import Namespace
from collections.abc import Sequence

from ..core import cost
from ..core.layers import Causal
from ..core.measure import Measured, measure
from ..describe import spans_text
from .question import Question
from .report import Report, note

# Query-key pairs that are measured without --measure.
UNASKED = 2e8  # a second or two
FOR_A_PLOT = 3e9  # half a minute


def worth_measuring(args: Namespace, q: Question, stacks: Sequence[Sequence[Causal]]) -> bool:
    if args.measure is False:
        return False
    budget = FOR_A_PLOT if args.plot else UNASKED
    if not args.measure and not cost.affordable(stacks, q.n, q.i, budget):
        if args.plot or args.seed or args.rope:  # these ask about it, and other flags do not
            note("the Jacobian was skipped as too slow; the sets are exact (--measure computes it)")
        return False
    for stack in stacks:
        cost.check_size(stack, q.n)
    if args.config:
        note("measured on a stand-in with this model's layer pattern and random weights")
    return True


def measurement(
    args: Namespace, q: Question, report: Report, name: str, stack: Sequence[Causal]
) -> Measured:
    def progress(step: str) -> None:
        report.progress(f"{name}: {step}")

    measured = measure(stack, q.n, q.i, args.seed, args.rope, progress)
    if len(measured.disputed):
        report.disputes.append(f"{name}: Jacobian and exact route, {spans_text(measured.disputed)}")
    return measured
