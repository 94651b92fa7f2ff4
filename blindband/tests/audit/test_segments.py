import numpy as np
import pytest

import blindband as bb
from blindband.tests import oracle

pytestmark = pytest.mark.filterwarnings("error")
DOCUMENTS, DRAFT = np.repeat([0, 1, 2], [5, 7, 4]), np.array([0, 0, 0, 0, -1, -1, 0, 0])


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def whole(stack):
    return lambda x: oracle.dense_forward(stack, x, noise(len(stack), 3, 16, 16) / 4)


def apart(stack, ids):
    def f(x):
        y = np.full(x.shape, np.nan)
        for segment in set(ids) - {-1}:
            y[ids == segment] = whole(stack)(x[ids == segment])
        return y

    return f


@pytest.mark.parametrize(
    ("text", "ids", "phrase"),
    [
        ("conv(3)", DOCUMENTS, "between segments: 6 pairs, e.g. output 5 moves with input 3"),
        ("ssm", DOCUMENTS, "between segments: 83 pairs, e.g. output 5 moves with input 0"),
        ("ssm", DRAFT, "discarded token: 4 pairs, e.g. output 6 moves with input 4"),
        (
            "window(2, sinks=1)*2",
            np.repeat([-1, 0], [3, 9]),
            "output 11 does not move with input 3",
        ),
    ],
)
def test_a_layer_that_ignores_the_segments_is_named(text, ids, phrase):
    stack, x = bb.parse(text), noise(len(ids), 16)
    bb.assert_reach(apart(stack, ids), x, stack, segments=ids.tolist())
    with pytest.raises(AssertionError, match=phrase):
        bb.assert_reach(whole(stack), x, stack, segments=ids)


def test_a_wrong_window_inside_the_segments_is_still_named():
    with pytest.raises(AssertionError, match=r"as window\(4\), expected window\(3\)"):
        f = apart([bb.Window(4)], DOCUMENTS)
        bb.assert_reach(f, noise(16, 16), [bb.Window(3)], segments=DOCUMENTS)


@pytest.mark.parametrize("spoilt", [np.inf, -np.inf, np.nan])
def test_padding_may_hold_infinity_which_must_reach_no_output(spoilt):
    ids, x = np.repeat([0, -1], [9, 3]), noise(12, 16)
    x[9:] = spoilt
    bb.assert_reach(apart([bb.Window(4)], ids), x, "window(4)", segments=ids)
    with pytest.raises(AssertionError, match="infinity leaks from padding, e.g. into output 0"):
        bb.assert_reach(whole([bb.Window(4)]), x, "window(4)", segments=ids)  # 0 · inf is NaN


def test_interleaved_segments_each_count_from_their_own_start():
    rng = np.random.default_rng(0)
    for text in ("chunk(3)", "window(2, sinks=1, stride=4)", "window(2, dilation=2), conv(2)"):
        stack, ids = bb.parse(text), rng.integers(-1, 2, 40)
        bb.assert_reach(apart(stack, ids), noise(40, 16), stack, segments=ids)


@pytest.mark.parametrize(
    ("x", "segments", "cause"),
    [
        (noise(8, 16), [0] * 7, "one id a position"),
        (noise(8, 16), [0.5] * 8, "whole numbers"),
        (noise(8, 16), [True] * 8, "whole numbers"),
        (noise(8, 16), [-1] * 8, "not all -1"),
        (noise(8, 16), [0, 0, 0, 0, 1, 1, 1, 1], "longest segment is too short"),
        (noise(8, 16) + np.c_[[0] * 7 + [np.inf]], [-1] + [0] * 7, "infinity at position 7"),
        ((noise(8, 16),) * 3, None, "assert_kernel"),
    ],
)
def test_bad_input_is_a_value_error_that_names_the_cause(x, segments, cause):
    with pytest.raises(ValueError, match=cause):
        bb.assert_reach(apart([bb.Window(4)], np.arange(8) // 4), x, "window(4)", segments=segments)


def test_assert_model_says_what_it_takes():
    with pytest.raises(ValueError, match="transformers model"):
        bb.assert_model(np.negative)
