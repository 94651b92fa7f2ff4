import numpy as np
import pytest

import blindband as bb
from blindband.core.lifetime import replay
from blindband.tests import oracle


@pytest.mark.parametrize(
    ("text", "token", "lost"),
    [
        ("window(4096, sinks=4)*32", 1000, 132_041),
        ("window(4096, sinks=4)*32", 2, None),
        ("chunk(8)*3", 10, 16),
        ("window(3, dilation=2)", 5, 6),
        ("window(2), window(5000, dilation=2)", 10**12, 10**12 + 10_000),
        ("window(1024M)*1000", 7, 8 + 1000 * (2**30 - 1)),
        ("window(8, stride=64)*2", 60, None),
        ("window(8, stride=64)", 60, 68),
    ],
)
def test_cases_by_hand(text, token, lost):
    assert bb.lost_at(bb.parse(text), token) == lost


def test_lost_at_is_the_first_zero_of_the_tokens_column_on_random_stacks():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(200):
        stack = oracle.random_stack(rng, 120, oracle.KINDS[:-1])
        paths = oracle.paths(stack, 120)
        for token in rng.integers(30, size=5):
            first = next((i for i in range(token, 120) if not paths[i, token]), None)
            assert bb.lost_at(stack, token) == first, (stack, token)
            outcomes.add(first is None)
    assert outcomes == {True, False}


def test_a_token_is_followed_through_dilations_whose_gaps_a_later_window_fills():
    rng = np.random.default_rng(1)
    for _ in range(60):
        dilated = [bb.Window(int(w), dilation=int(d)) for w, d in rng.integers(2, 6, size=(3, 2))]
        stack = [*dilated, bb.Window(int(rng.integers(1, 7)))]
        first = np.flatnonzero(~oracle.paths(stack, 80)[:, 0])[0]
        assert bb.lost_at(stack, 0) == first, stack


def test_replay_starts_at_the_earliest_input_that_reaches_and_is_no_sink():
    rng = np.random.default_rng(2)
    for _ in range(100):
        reached, sinks = rng.random(12) < 0.4, int(rng.integers(13))
        first = next((j for j in range(sinks, 12) if reached[j]), 12)
        support = np.array(oracle.intervals(reached), dtype=int).reshape(-1, 2)
        assert replay(support, sinks, 11) == 12 - first, (reached, sinks)


@pytest.mark.parametrize(
    ("stack", "token", "cause"),
    [
        ([bb.Window(4)], -1, "token"),
        ([bb.Mask(np.eye(3, dtype=bool))], 0, "Mask"),
        ([bb.Window(2), bb.Window(2**30, dilation=2)], 0, "4,194,304 positions"),
    ],
)
def test_what_cannot_be_followed_is_refused(stack, token, cause):
    with pytest.raises(ValueError, match=cause):
        bb.lost_at(stack, token)


def test_a_stride_keeps_only_a_token_that_reaches_one_of_its_multiples():
    stack = bb.parse("window(300, stride=1000), window(2, dilation=2)")
    assert bb.lost_at(stack, 1) == 1 + 299 + 2 + 1
    assert bb.lost_at(stack, 1000) is None
