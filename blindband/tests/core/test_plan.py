from itertools import product

import numpy as np
import pytest

import blindband as bb
from blindband.core import plan
from blindband.core.stacks import with_windows
from blindband.tests import oracle

PLAIN = ("window", "chunk", "conv")
MIXES = [PLAIN, ("chunk",), ("dilated", "strided", "window", "conv"), oracle.KINDS[:-1]]


def depth_by_trial(stack, i):
    masks = [oracle.mask(layer, i + 1).astype(float) for layer in stack]
    paths = np.eye(i + 1)
    for depth in range((i + 1) * len(stack)):
        paths = (masks[depth % len(stack)] @ paths > 0).astype(float)
        if paths[i].all():
            return depth + 1
    return None


@pytest.mark.parametrize("kinds", MIXES)
def test_closing_depth_and_window_are_the_least_that_close(kinds):
    rng = np.random.default_rng(0)
    for _ in range(50):
        i = int(rng.integers(45))
        stack = oracle.random_stack(rng, i + 1, kinds)
        assert plan.closing_depth(stack, i) == depth_by_trial(stack, i), (stack, i)
        sizes = range(1, i + 2) if any(isinstance(x, bb.Window) for x in stack) else []
        closing = (w for w in sizes if bb.reach(with_windows(stack, w=w), i + 1) == [(0, i)])
        assert plan.closing_window(stack, i) == next(closing, None), (stack, i)


def test_chunks_beside_dilations_close_at_the_least_depth_at_every_position():
    for chunk, dilation in product(range(2, 5), repeat=2):
        pair = [bb.Chunk(chunk), bb.Window(2, dilation=dilation)]
        for stack, i in product([pair, pair[::-1], [*pair, bb.Conv(2)]], range(20)):
            assert plan.closing_depth(stack, i) == depth_by_trial(stack, i), (stack, i)


def test_a_search_with_no_shortcut_gives_up_once_its_cycles_add_up_to_the_limit(monkeypatch):
    stack = bb.parse("chunk(2), window(2, dilation=2)")
    monkeypatch.setattr(plan, "MAX_STEPS", 20 * plan.LAYER_STEPS)
    assert plan.closing_depth(stack, 9) == depth_by_trial(stack, 9)
    with pytest.raises(plan.Unsettled):
        plan.closing_depth(stack, 99)


def test_the_horizon_is_the_last_position_with_nothing_blind():
    rng = np.random.default_rng(1)
    for _ in range(60):
        stack = oracle.random_stack(rng, 60, PLAIN)
        sees_all = oracle.paths(stack, 60).sum(axis=1) == np.arange(1, 61)
        assert oracle.intervals(sees_all) == [(0, plan.horizon(stack))]


@pytest.mark.parametrize(
    ("text", "n", "depth"),
    [
        ("window(3), conv(1)", 5, 3),
        ("window(2)", 10**8, 10**8 - 1),
        ("chunk(4), window(2)", 4 * 10**7, 2 * 10**7 - 1),
        ("chunk(8192)*1000", 10**8, None),
        ("window(8, sinks=4, stride=64)", 2**20, 10),
        ("window(3, dilation=2)", 2**16, None),
    ],
)
def test_long_contexts_are_planned_without_walking_them(text, n, depth):
    assert plan.closing_depth(bb.parse(text), n - 1) == depth


def test_prices_equal_summed_masks():
    rng = np.random.default_rng(2)
    for _ in range(80):
        n, depth = int(rng.integers(1, 50)), int(rng.integers(1, 7))
        stack = oracle.random_stack(rng, n, oracle.KINDS[:-1])
        layers = [x for x in (stack * depth)[:depth] if not isinstance(x, bb.SSM | bb.Conv)]
        masks = [oracle.mask(layer, n + 100)[:, :n] for layer in layers]
        scores = sum(mask[:n].sum() for mask in masks)
        cached = sum(mask[n - 1 :].any(axis=0).sum() for mask in masks)
        assert plan.price(stack, n, depth) == (scores, cached), (stack, n, depth)
        peak = max(plan.price(stack, m, depth)[1] for m in range(1, n + 1))
        assert plan.cached_peak(stack, n, depth) == peak, (stack, n, depth)


def test_prices_stay_exact_past_what_a_float_holds():
    n = 2**39 + 1
    for layer in (bb.Full(), bb.Chunk(n), bb.Window(n)):
        assert plan.price([layer], n, 1) == (n * (n + 1) // 2, n)


def test_the_peak_of_many_unrelated_chunks_is_not_guessed():
    sizes = range(1000, 1100)
    assert plan.cached_peak([bb.Chunk(c) for c in sizes], 10**8) is None
