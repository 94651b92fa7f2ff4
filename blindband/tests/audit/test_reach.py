import numpy as np
import pytest

import blindband as bb
from blindband.tests import oracle
from blindband.tests.audit.kernels import rounded

pytestmark = pytest.mark.filterwarnings("error")


def noise(n, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal((n, 16)).astype(dtype)


def attention(rule, depth=1, norm=True, seed=1):
    """Somebody's own layers: LayerNorm, dense softmax and a residual, in the precision of x."""
    weights = np.random.default_rng(seed).standard_normal((depth, 3, 16, 16)) / 4

    def f(x):
        allowed = rule(np.arange(len(x))[:, None], np.arange(len(x)))
        for wq, wk, wv in weights.astype(x.dtype):
            u = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) if norm else x
            scores = np.where(allowed, (u @ wq) @ (u @ wk).T / 4, -np.inf)
            e = np.exp(scores - scores.max(1, keepdims=True))
            x = x + e / e.sum(1, keepdims=True) @ (u @ wv)
        return x

    return f


def window(w, sinks=0):
    return lambda q, k: (k <= q) & ((q - k < w) | (k < sinks))


FAULTS = {  # intended, n, the right rule, the faulty rule, what the message must say
    "one key too many": (
        "window(4)*3", 16, window(4), lambda q, k: (k <= q) & (q - k <= 4),
        ["extra past", "output 15 moves with [3, 15], expected [6, 15]",
         "as window(5), expected window(4)"],
    ),
    "one key too few": (
        "window(4)*3", 16, window(4), window(3),
        ["missing past: 24 pairs", "as window(3), expected window(4), in each of 3 layers"],
    ),
    "window dropped": (
        "window(4)*2", 16, window(4), lambda q, k: k <= q,
        ["extra past", "output 15 moves with [0, 15], expected [9, 15]", "behaves as full"],
    ),
    "sinks without the causal bound": (
        "window(4, sinks=4)", 16, window(4, 4), lambda q, k: window(4)(q, k) | (k < 4),
        ["future leak: 6 pairs", "output 0 moves with [0, 3], expected [0, 0]"],
    ),
    "left bound only": (
        "window(3)", 8, window(3), lambda q, k: q - k < 3, ["future leak: 28 pairs"],
    ),
    "sinks on top of the budget": (
        "window(4, sinks=2)", 12, window(4, 2), window(6, 2),
        ["extra past", "behaves as window(6, sinks=2), expected window(4, sinks=2)"],
    ),
    "sinks dropped": (
        "window(4, sinks=2)", 12, window(4, 2), window(4),
        ["missing past", "behaves as window(4), expected window(4, sinks=2)"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_and_the_right_version_passes(name, dtype):
    text, n, right, faulty, phrases = FAULTS[name]
    stack, x = bb.parse(text), noise(n, dtype)
    bb.assert_reach(attention(right, len(stack)), x, stack)
    with pytest.raises(AssertionError) as caught:
        bb.assert_reach(attention(faulty, len(stack)), x, stack)
    for phrase in phrases:
        assert phrase in str(caught.value)


def test_a_block_average_sent_back_to_its_own_block_is_a_future_leak():
    full = attention(lambda q, k: k <= q)
    bb.assert_reach(full, noise(16), [bb.Full()])
    with pytest.raises(AssertionError, match="future leak: 24 pairs"):
        bb.assert_reach(
            lambda x: full(x) + x.reshape(4, 4, 16).mean(1).repeat(4, 0), noise(16), [bb.Full()]
        )


def test_a_mixed_stack_is_described_end_to_end():
    with pytest.raises(AssertionError, match=r"window\(7\), expected window\(6\), end to end"):
        bb.assert_reach(attention(window(4), 2), noise(16), bb.parse("window(4), window(3)"))


def test_probing_equals_boolean_products_on_random_stacks():
    rng = np.random.default_rng(0)
    for _ in range(12):
        stack = oracle.random_stack(rng, 20, deepest=3)
        weights = rng.standard_normal((len(stack), 3, 16, 16)) / 4
        seen = bb.probe(lambda x, s=stack, w=weights: oracle.dense_forward(s, x, w), noise(20))
        assert (seen == oracle.paths(stack, 20)).all()


@pytest.mark.parametrize(
    "x",
    [
        np.arange(9) % 4,
        np.zeros(9, np.uint8),
        np.ones(9, bool),
        np.zeros(9),
        np.ones((9, 2), np.float16),
    ],
)
def test_any_input_gets_a_valid_replacement_and_is_left_unchanged(x):
    def f(x):
        assert x.dtype == before.dtype and (x.dtype.kind == "f" or 0 <= x.min() <= x.max() < 4)
        total = np.cumsum(x, axis=0, dtype=float)
        x[:] = 0  # f may scribble on its argument
        return total

    before = x.copy()
    assert (bb.probe(f, x) == np.tri(9, dtype=bool)).all()
    assert (x == before).all()


def test_the_replacement_survives_a_layer_norm():
    x = noise(12)[:, :2]
    signs = bb.probe(lambda x: np.sign(x - x.mean(1, keepdims=True)), x)  # LayerNorm at width 2
    assert (signs == np.eye(12, dtype=bool)).all()


def test_a_window_of_4096_costs_a_handful_of_calls():
    calls = []

    def f(x):
        calls.append(1)
        return np.convolve(x, np.ones(4097))[: len(x)]

    with pytest.raises(AssertionError, match=r"as window\(4097\), expected window\(4096\)"):
        bb.assert_reach(f, noise(4200)[:, 0], [bb.Window(4096)], inputs=[0, 50, -1])
    assert len(calls) < 10


@pytest.mark.parametrize(
    ("text", "enough"), [("window(4, sinks=2)", 7), ("chunk(8)", 9), ("window(4)*3", 11)]
)
def test_too_short_an_input_is_refused_with_a_length_that_does(text, enough):
    stack = bb.parse(text)
    weights = noise(len(stack) * 48).reshape(-1, 3, 16, 16) / 4

    def right(x):
        return oracle.dense_forward(stack, x, weights)

    for n in (2, enough - 1):
        with pytest.raises(ValueError, match=f"too short.*Use {enough} or more"):
            bb.assert_reach(right, noise(n), stack)
        with pytest.raises(AssertionError, match="missing past"):  # the refusal hides no fault
            bb.assert_reach(np.negative, noise(n), stack)
    bb.assert_reach(right, noise(enough), stack)


def test_faded_moves_that_no_other_input_would_show_are_not_all_tried_again():
    calls, n = [], 2048

    def running_mean(x):
        calls.append(1)
        return rounded(x + x.cumsum(0) / np.c_[1 : n + 1], "bfloat16")

    with pytest.warns(UserWarning, match="faded"):
        bb.assert_reach(running_mean, noise(n, "f4")[:, :4], "full")
    assert len(calls) < 1.2 * n


def test_a_sharp_softmax_over_many_inputs_is_tried_again_until_every_pair_moves():
    f, x = attention(window(8), norm=False), 3 * noise(400, "f4")
    assert not bb.probe(f, x)[window(8)(*np.ogrid[:400, :400])].all()
    bb.assert_reach(f, x, "window(8)")


def test_a_check_that_could_not_fail_warns():
    with pytest.warns(UserWarning, match=r"hides window\(4\): check layer by layer"):
        bb.assert_reach(attention(window(99), 2), noise(16), [bb.Window(4), bb.Full()])
    with pytest.warns(UserWarning, match="no output is blind to the inputs tried"):
        bb.assert_reach(attention(window(99)), noise(16), [bb.Window(4)], inputs=[14])


@pytest.mark.parametrize(
    ("f", "x", "options", "cause"),
    [
        (lambda x: x * (np.random.random(x.shape) > 0.5), noise(8), {}, "not repeatable"),
        (lambda x: x * np.nan, noise(8), {}, "NaN"),
        (lambda x: x[None], noise(8), {}, "no batch"),
        (lambda x: None, noise(8), {}, "array of numbers"),
        (lambda x: (x, x[0]), noise(8), {}, "not in a tuple"),
        (np.negative, noise(8)[None], {}, "no batch"),
        (np.negative, ["a", "b"], {}, "floats or integer"),
        (np.negative, noise(8), {"inputs": []}, "at least one"),
        (np.negative, noise(8), {"inputs": [8]}, "inputs"),
        (np.negative, np.zeros(20_000_000, "i1"), {}, "53 inputs or fewer"),
        (np.negative, np.zeros(20_000_000, "i1"), {"inputs": range(20_000_000)}, "53 inputs"),
        (np.negative, np.zeros(20_000_000, "i1"), {"inputs": [0]}, "length of x"),
        (np.negative, noise(8), {"atol": -1}, "atol"),
    ],
)
def test_what_cannot_be_probed_is_a_value_error(f, x, options, cause):
    with pytest.raises(ValueError, match=cause):
        bb.probe(f, x, **options)


def test_fft_rounding_is_reported_with_its_size_and_passes_under_atol():
    def f(x):
        return np.fft.irfft(
            np.fft.rfft(x, 64, axis=0) * np.fft.rfft([1, 2, 3], 64)[:, None], axis=0
        )[:32]

    with pytest.raises(AssertionError, match=r"(?s)largest move is \d.\de-1[56].*try atol="):
        bb.assert_reach(f, noise(32), [bb.Conv(3)])
    bb.assert_reach(f, noise(32), [bb.Conv(3)], atol=1e-12)


@pytest.mark.parametrize("norm", [True, False])
def test_the_faded_edge_of_a_deep_float32_stack_is_a_warning(norm):
    f = attention(window(8, 4), 8, norm)
    with pytest.warns(UserWarning, match="faded"):  # float32 inside, whatever goes in and out
        bb.assert_reach(
            lambda x: f(x.astype("f4")).astype(float), noise(128), [bb.Window(8, 4)] * 8
        )


def test_moves_under_atol_are_a_warning_if_they_are_real_and_missing_if_they_are_rounding():
    def faint(x):
        return x + np.convolve(x, [0, 1, 1e-2])[: len(x)]

    def by_differences(x):  # a sum of 3, whose rounding depends on the whole past
        return x.cumsum() - np.r_[0, 0, 0, x.cumsum()[:-3]]

    x = noise(32)[:, 0]
    with pytest.warns(UserWarning, match="30 pairs did not move by more than atol=0.05"):
        bb.assert_reach(faint, x, "conv(3)", atol=0.05)
    for stack in ("conv(4)", "full"):
        with pytest.raises(AssertionError, match="(?s)missing past.*atol=1e-09"):
            bb.assert_reach(by_differences, x, stack, atol=1e-9)


def test_fading_does_not_excuse_dropped_sinks_or_a_reset_state():
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_reach(attention(window(8), 8), noise(80, "f4"), [bb.Window(8, 4)] * 8)
    q, k = np.ogrid[:128, :128]
    kernel = (np.tri(128) * 0.5 ** abs(q - k)).astype("f4")
    with pytest.warns(UserWarning, match="faded"):
        bb.assert_reach(lambda x: kernel @ x, noise(128, "f4"), [bb.SSM(0.5)])
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_reach(
            lambda x: kernel * (q // 64 == k // 64) @ x, noise(128, "f4"), [bb.SSM(0.5)]
        )


def by_sums_of_logarithms(x):
    """minGRU's h = (1 - z)·h + z·y. Any input changes how all the later sums round."""
    z, y = 1 / (1 + np.exp(-x[:, :2])), np.exp(x[:, 2:4] / 2)
    decay = np.log1p(-z).cumsum(0)
    return np.exp(decay + np.logaddexp.accumulate(np.log(z * y) - decay))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_holes_in_a_scans_rounding_are_no_fault_and_hide_no_reset(dtype):
    for seed in range(6):
        x = np.random.default_rng(seed).standard_normal((175, 4)).astype(dtype)
        with pytest.warns(UserWarning, match="faded"):
            bb.assert_reach(by_sums_of_logarithms, x, "ssm")
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_reach(
            lambda x: np.vstack([*map(by_sums_of_logarithms, np.split(x, [150]))]), x, "ssm"
        )


def test_a_state_that_is_cut_off_where_it_is_already_faint_is_a_fault():
    q, k = np.ogrid[:64, :64]
    kernel = (window(14)(q, k) * 0.5 ** abs(q - k)).astype("f4")
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_reach(lambda x: kernel @ x, noise(64, "f4"), "ssm")


@pytest.mark.parametrize(
    ("dtype", "weight", "stack"), [("f2", 0.1, "ssm"), ("f4", 0.1, "ssm"), ("f4", 1e-4, "full")]
)
def test_a_distance_that_is_skipped_is_a_fault_though_the_moves_come_back(dtype, weight, stack):
    q, k = np.ogrid[:40, :40]
    kernel = np.where(q == k, 1, weight * (q > k) * (q - k != 5)).astype(dtype)
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_reach(lambda x: kernel @ x, noise(40, dtype), stack)


@pytest.mark.parametrize(("depth", "dtype"), [(2, "f2"), (3, "f2"), (4, "f4")])
def test_fading_does_not_excuse_a_window_that_is_one_key_short(depth, dtype):
    x, stack = noise(7 * depth + 12, dtype), [bb.Window(8)] * depth
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_reach(attention(window(7), depth), x, stack)


@pytest.mark.parametrize(("depth", "dtype", "weight"), [(1, "f4", 1), (2, "f2", 0.05)])
def test_sinks_that_a_bias_fades_are_a_warning(depth, dtype, weight):
    q, k = np.ogrid[:64, :64]
    kernel = np.where(q == k, 1, weight * window(4, 2)(q, k) * 0.7 ** abs(q - k))
    kernel = np.linalg.matrix_power(kernel, depth).astype(dtype)
    with pytest.warns(UserWarning, match="faded"):
        bb.assert_reach(lambda x: kernel @ x, noise(64, dtype), [bb.Window(4, 2)] * depth)


@pytest.mark.parametrize("seed", range(6))
def test_a_max_that_misses_some_changes_is_not_taken_for_a_mask(seed):
    x = np.random.default_rng(seed).standard_normal((16, 4))
    with pytest.warns(UserWarning, match="did not move"):
        bb.assert_reach(np.maximum.accumulate, x, "full")


def test_moves_that_only_extend_the_reach_are_never_called_rounding():
    with pytest.raises(AssertionError, match="extra past") as caught:
        bb.assert_reach(attention(window(7), 12), noise(96, "f4"), "window(6)*12")
    assert "atol" not in str(caught.value) and "one layer at a time" in str(caught.value)


@pytest.mark.parametrize("batch", [2, 12])
def test_ids_with_a_batch_axis_are_told_so(batch):
    ids = np.arange(batch * 16).reshape(batch, 16) % 7
    with pytest.raises(ValueError, match="axis 0 may be a batch"):
        bb.assert_reach(lambda ids: ids.cumsum(axis=1), ids, bb.Window(4))


def test_nothing_is_claimed_about_inputs_that_were_not_tried():
    with pytest.raises(AssertionError, match=r"inputs tried, behaves as window\(1\), expected"):
        bb.assert_reach(np.negative, noise(128), "window(8, sinks=4)", inputs=[3, 4, 100])
    with pytest.raises(AssertionError) as caught:  # 1 is a sink and 50 is not, so there are 2 to 50
        bb.assert_reach(attention(window(3, 9)), noise(64), "window(4, sinks=4)", inputs=[1, 50])
    assert "behaves" not in str(caught.value)


def test_probe_takes_a_function_that_changes_the_length_and_assert_reach_does_not():
    def strided(x):
        return np.convolve(x, [1, 2, 3], "valid")[::2]

    x = noise(9)[:, 0]
    assert [np.flatnonzero(row).tolist() for row in bb.probe(strided, x)] == [
        [2 * i, 2 * i + 1, 2 * i + 2] for i in range(4)
    ]
    with pytest.raises(ValueError, match="length 9"):
        bb.assert_reach(strided, x, bb.Conv(3))


def test_a_message_gives_an_inputs_position_and_not_its_place_among_those_tried():
    with pytest.raises(AssertionError, match="output 54 moves with input 50;"):
        bb.assert_reach(attention(window(5)), noise(64), bb.Window(4), inputs=[20, 50])


def test_probe_sees_the_moves_of_integers_that_float64_would_round():
    moved = bb.probe(lambda x: x.cumsum(0) + 2**60, np.arange(8))
    assert (moved == np.tri(8, dtype=bool)).all()


def test_a_function_that_changes_the_length_is_sent_to_probe():
    with pytest.raises(ValueError, match="use probe"):
        bb.assert_reach(lambda x: x[::2], np.arange(8.0), "conv(1)")


def test_one_number_in_an_array_is_no_list_of_inputs():
    with pytest.raises(ValueError, match="inputs must list"):
        bb.probe(lambda x: x, np.arange(8.0), inputs=np.array(3))


def test_pairs_that_are_judged_in_parts_lose_no_fault(monkeypatch):
    def conv(x):
        return x + np.pad(x, ((1, 0), (0, 0)))[:-1]

    def leaky(x, j):
        return conv(x) + (np.arange(61) == 60)[:, None] * x[j]

    x = np.random.default_rng(0).standard_normal((61, 2))
    whole = bb.probe(conv, x)
    monkeypatch.setattr("blindband.audit.pairs.PAIRS_IN_A_PART", 600)
    assert (bb.probe(conv, x) == whole).all()
    bb.assert_reach(conv, x, "conv(2)")
    for j in range(40, 50):
        with pytest.raises(AssertionError, match=f"(?s)in a sample of.*60 moves with input {j}"):
            bb.assert_reach(lambda x, j=j: leaky(x, j), x, "conv(2)")
