"""The two runs of a model: a short one that tries every position, and a long one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...core.intervals import Ints
from ...core.layers import Layer
from ..fading import SHRINK
from ..plan import Plan, Planner, edges_of, inputs_to_change
from ..schedules import FEW_TOKENS, PAST_AN_EDGE, SHORT_PREFILL, Schedule

# Before a pair is called missing, it is tried with the other inputs this many times smaller. That
# takes a softmax out of saturation, as the last ones are below any norm's epsilon.
SHRINKS = tuple(SHRINK**attempt for attempt in range(6))
FEW_SHRINKS = (1, SHRINK**4, SHRINK**7)  # where there are far edges to spend the calls on
FEW_PADS = 2 * FEW_TOKENS + 1  # so that a prompt is past an edge with them, and short of it without
LOUD_EVERY = 3  # positions near an edge


@dataclass(frozen=True)
class Span:
    """What `generate` is given: a prompt that begins with some pads, and the length to reach."""

    prompt: int
    end: int
    pads: int = 0


@dataclass(frozen=True)
class Run:
    planner: Planner
    plan: Plan  # its schedules are fed with position_ids
    plain_loops: list[Schedule]  # and these without
    shrinks: Sequence[int]
    spans: list[Span]
    padded: Span
    pads_a_lone_row: bool  # too, as a model may skip its mask in a batch of one
    # One key among thousands is lost in an output's rounding. So these schedules are fed with all
    # the states tiny but a few: some that are evicted past an edge, and some that are written there
    loud_schedules: list[Schedule]
    loud_keys: Ints
    saves_memory: bool  # it keeps the layers' outputs pooled, and leaves the logits to `generate`

    @property
    def n(self) -> int:
        return self.planner.n


def short_run(n: int, masks: Sequence[Layer], chunked: bool, shrinks: Sequence[int]) -> Run:
    """The cache is cut where it is nearly empty, about to fill up, and past full. The padded prompt
    is mostly pads, so that a state has no time to forget them."""
    planner = Planner(n, chunked)
    filling = max((edge for edge in edges_of(masks) if edge < n), default=n // 3)
    cuts = sorted({SHORT_PREFILL, max(filling - 1, SHORT_PREFILL), n - FEW_TOKENS})
    return Run(
        planner,
        Plan(planner.fewest_calls(), planner.at_places(n, cuts), places=np.arange(n)),
        plain_loops=[planner.whole_decode(), *planner.across_edges([filling])],
        shrinks=shrinks,
        spans=[Span(SHORT_PREFILL, n), Span(n - FEW_TOKENS, n)],
        padded=Span(n // 2, n, pads=3 * (n // 2) // 4),
        pads_a_lone_row=True,
        loud_schedules=[],
        loud_keys=np.arange(0),
        saves_memory=False,
    )


def long_run(n: int, masks: Sequence[Layer], chunked: bool, edges: list[int]) -> Run:
    """The padded row passes the last edge only once it is decoding."""
    planner = Planner(n, chunked)
    crossings = [Span(edge - FEW_TOKENS, min(edge + PAST_AN_EDGE, n)) for edge in edges]
    width = min(max(edges) + FEW_TOKENS, n - 1)
    near = np.add.outer([0, *edges], np.arange(PAST_AN_EDGE))
    return Run(
        planner,
        Plan(planner.fewest_calls(), planner.at_edges(edges), inputs_to_change(n, masks)),
        plain_loops=[planner.whole_decode()],
        shrinks=FEW_SHRINKS,
        spans=[*crossings, Span(n - FEW_TOKENS, n), Span(SHORT_PREFILL, n)],
        padded=Span(width, min(width + PAST_AN_EDGE, n), FEW_PADS),
        pads_a_lone_row=False,
        loud_schedules=planner.across_edges(edges),
        loud_keys=near[near % LOUD_EVERY == 0],
        saves_memory=True,
    )
