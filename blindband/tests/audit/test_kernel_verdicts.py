"""What fails, what only warns, and the right kernels that must do neither."""

import re
from dataclasses import dataclass

import numpy as np
import pytest

import blindband as bb
from blindband.tests.audit import campaign
from blindband.tests.audit.kernels import rounded
from blindband.tests.audit.test_kernel import IN_16_BITS, RIGHT, W4, arrays, dots, kernel, window

pytestmark = pytest.mark.filterwarnings("error", IN_16_BITS)
FULL = window(2**20)


def exact(f):
    return lambda *given: f(*(x.astype(float) for x in given))


def rounded_once(f):
    return lambda *given: exact(f)(*given).astype(given[0].dtype)


def causal_scores(q, k):
    i, j = np.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None], np.arange(k.shape[2])
    return np.where(j <= i, dots(q, k), -np.inf)


def test_q_and_k_of_two_widths_are_refused_without_a_reference_but_only_after_the_mask():
    q, k, v = arrays()

    def narrow(f):
        return lambda q, k, v: f(q[..., :4], k, v)

    with pytest.raises(ValueError, match="differ in width.*reference="):
        bb.assert_kernel(narrow(RIGHT), q, k[..., :4], v, W4)
    with pytest.raises(AssertionError, match=r"behaves as window\(4\)"):
        bb.assert_kernel(narrow(RIGHT), q, k[..., :4], v, "window(5)")
    bb.assert_kernel(narrow(RIGHT), q, k[..., :4], v, W4, reference=narrow(RIGHT))


def test_a_kernel_that_is_its_own_reference_is_still_held_to_its_own_keys():
    alibi = kernel(window(4), lambda s, i, j: s - 0.3 * (i - j))

    def wrong_page(q, k, v):
        return alibi(q, k[:, :, np.r_[:8, 4:8, 12:16]], v)

    bb.assert_kernel(alibi, *arrays(), W4, reference=alibi)
    with pytest.raises(AssertionError, match="through k|another key's k"):
        bb.assert_kernel(wrong_page, *arrays(), W4, reference=wrong_page)

    def swapped(q, k, v):
        return kernel(FULL)(q, k[:, :, np.r_[1, 0, 2:16]], v)

    with pytest.raises(AssertionError, match="another key's k"):
        bb.assert_kernel(swapped, *arrays(queries=1), "full", reference=swapped)


def test_over_10_percent_on_the_callers_arrays_fails_though_rounding_explains_it():
    def half_scores(q, k, v):
        s = dots(q.astype(float), k.astype(float)).astype(np.float16).astype(float)
        e = np.exp(s - s.max(3, keepdims=True))
        return (e / e.sum(3, keepdims=True) @ v).astype(np.float16)

    def two_keys(gap):
        """Their scores are 1200 and 1200 + gap, which float16 rounds to a tie."""
        q, k = np.float16([[[[40, 1, 0, 0]]]]), np.float16([[[[60, 0, 0, 0], [60, 2 * gap, 0, 0]]]])
        return q, k, np.eye(2, 8, dtype=np.float16)[None, None]

    with pytest.raises(AssertionError, match="(?s)off by 12.*may need more precision"):
        bb.assert_kernel(half_scores, *two_keys(0.28), "full")  # 1 - 0.5 / sigmoid(0.28) is 12%
    assert campaign.outcome(bb.assert_kernel, half_scores, *two_keys(0.18), "full") != "failed"


def test_a_kernel_may_be_an_object_that_cannot_be_compared():
    @dataclass
    class Scaled:
        times: np.ndarray

        def __call__(self, q, k, v):
            return RIGHT(q, k, v) * self.times[0]

    bb.assert_kernel(Scaled(np.ones(2)), *arrays(), W4, reference=Scaled(np.ones(2)))
    with pytest.raises(AssertionError, match="differs from the reference"):
        bb.assert_kernel(Scaled(np.full(2, 2.0)), *arrays(), W4, reference=Scaled(np.ones(2)))


def test_rounding_to_16_bits_is_told_of_though_the_audits_noise_comes_through_whole():
    def coarse(q, k, v):  # each query reads one key, so on noise its output is a bfloat16 already
        return rounded(v, "bfloat16").astype(v.dtype)

    given = np.random.default_rng(0).standard_normal((3, 1, 2, 16, 8), np.float32)
    with pytest.warns(UserWarning, match="rounds as a coarser type"):
        bb.assert_kernel(coarse, *given, "window(1)")


def test_a_row_that_the_outputs_type_cannot_hold_is_no_fault():
    with_a_sink = kernel(window(4), logit=2)
    q, _, v = arrays(dtype=np.float16)
    q, k = np.ones_like(q), np.full_like(q, -8)
    assert exact(with_a_sink)(q, k, v).all() and not rounded_once(with_a_sink)(q, k, v).any()
    bb.assert_kernel(rounded_once(with_a_sink), q, k, v, W4, reference=exact(with_a_sink))
    bb.assert_kernel(exact(with_a_sink), q, k, v, W4, reference=rounded_once(with_a_sink))


@pytest.mark.parametrize("reference", [None, exact(kernel(FULL))])
def test_a_row_whose_values_cancel_is_named_and_excuses_no_other(reference):
    def f(q, k, v):
        e = np.exp((s := causal_scores(q, k)) - s.max(3, keepdims=True))
        return rounded(e / e.sum(3, keepdims=True), "bfloat16").astype("f4") @ v

    q, k, v = arrays(heads=1)
    v = v[..., :1].copy()
    weights = bb.probe_kernel(lambda _, __, v: kernel(FULL)(q, k, v), q, k, v)[0, 0, 15]
    v[0, 0, 15] = (1e-6 - weights[:15] @ v[0, 0, :15]) / weights[15]
    with pytest.warns(UserWarning, match=r"all but cancel.*head 0, queries \[15, 15\]"):
        bb.assert_kernel(f, q, k, v, "full", reference=reference)

    def spoilt(*given):
        return f(*given) * (1.12 if np.array_equal(given[2], v) else 1)

    with pytest.raises(AssertionError, match="on your own arrays"):
        bb.assert_kernel(spoilt, q, k, v, "full", reference=reference)


def by_its_log_sum(kind):
    def f(q, k, v):
        s = rounded(causal_scores(rounded(q, kind), rounded(k, kind)), kind)
        lse = rounded(np.logaddexp.reduce(s, axis=3, keepdims=True), kind)
        return rounded(rounded(np.exp(rounded(s - lse, kind)), kind) @ v, kind).astype(q.dtype)

    return f


@pytest.mark.parametrize("reference", [None, exact(kernel(FULL))])
@pytest.mark.parametrize(("n", "queries", "offset"), [(64, 64, 0), (4096, 1, 0), (64, 64, 9)])
def test_a_rounded_log_sum_does_not_fail_under_10_percent(n, queries, offset, reference):
    f, given = by_its_log_sum("bfloat16"), arrays(n, 2, queries=queries, width=64)
    if offset:  # scores near 10, whose lse is rounded by up to 3%
        for x in given:
            x[..., 0] = offset
    assert campaign.outcome(bb.assert_kernel, f, *given, "full", reference=reference) == "warned"


def float16_with_no_maximum(finish):
    def f(q, k, v):
        e = np.exp(dots(q, k)) * window(4)(0, *np.ogrid[:16, :16])
        return finish(e / e.sum(3, keepdims=True) @ v)

    return f


@pytest.mark.parametrize("finish", [np.asarray, np.nan_to_num])
@pytest.mark.parametrize("reference", [None, exact(RIGHT)])
def test_a_float16_kernel_that_overflows_on_louder_scores_only_warns(finish, reference):
    f, given = float16_with_no_maximum(finish), arrays(batch=8, dtype=np.float16)
    with pytest.warns(UserWarning, match="with scores near 15, the kernel goes wrong"):
        bb.assert_kernel(f, *given, W4, reference=reference)


def test_a_float32_sum_that_takes_a_key_at_a_time_may_lose_the_weak_ones():
    def f(q, k, v):
        e = np.exp((s := dots(q, k)) - s.max(3, keepdims=True))
        return (e[:, :, 0, :, None] * v).cumsum(2)[:, :, -1:] / e.cumsum(3)[..., -1:]

    q, k, v = arrays(2**13, heads=1, queries=1, width=32)
    q[...], k[...], v[:, :, 0] = 1, 0, 0.01
    k[:, :, 0], v[..., 1] = 3, 1  # each other key has 4e-8 of the first one's weight
    v[:, :, 0, 1] = 2
    assert np.abs(f(q, k, v) - exact(kernel(FULL))(q, k, v)).max() > 1e-4
    bb.assert_kernel(f, q, k, v, "full", inputs=[0])


def test_a_long_context_excuses_nothing_in_float64():
    right = kernel(FULL)
    q, k, v = arrays(2**15, heads=1, queries=1, width=32, dtype=np.float64)

    def faulty(*given):
        return right(*given) * (1.002 if np.array_equal(given[0], 24 * q) else 1)

    with pytest.raises(AssertionError, match="off by 0.2%"):
        bb.assert_kernel(faulty, 24 * q, k, v, "full", reference=exact(right), inputs=[0])


def delayed(b, h, q, kv):
    return (q - 16 < kv) & (kv <= q - 8)


@pytest.mark.parametrize("reference", [None, kernel(lambda h, i, j: delayed(0, h, i, j))])
def test_a_query_that_may_read_no_key_must_give_zero(reference):
    allowed, given = delayed(0, 0, *np.ogrid[:32, :32]), arrays(32)

    def finite_mask(q, k, v):
        s = np.where(allowed, dots(q, k), -1e9)
        e = np.exp(s - s.max(3, keepdims=True))
        return e / e.sum(3, keepdims=True) @ v

    def times(x):
        return lambda *given: np.where(allowed.any(1)[:, None], finite_mask(*given), x)

    bb.assert_kernel(times(0), *given, bb.Mask(delayed), reference=reference)
    for faulty in (finite_mask, times(np.nan)):
        with pytest.raises(AssertionError, match=r"(?s)must give 0.*queries \[0, 7\].*segments="):
            bb.assert_kernel(faulty, *given, bb.Mask(delayed), reference=reference)


@pytest.mark.parametrize("spoilt", range(3))
@pytest.mark.parametrize("clamped", [(1, 0, 5), (0, 0, 12)])
def test_a_nan_in_q_k_or_v_leaves_out_only_the_rows_that_read_it(spoilt, clamped):
    given = arrays(batch=2)
    given[0][clamped] = 200 * given[1][clamped[:2]][clamped[2] - 3 : clamped[2] + 1].mean(0)
    given[spoilt][0, 0, 3, 0] = np.nan
    clamping = kernel(window(4), lambda s, i, j: s.clip(-40, 40))
    with pytest.raises(AssertionError, match="batch row {}, head {}: query {} ".format(*clamped)):
        bb.assert_kernel(clamping, *given, W4)
    with pytest.warns(UserWarning, match="went unchecked: batch row 0, head 0, queries"):
        bb.assert_kernel(RIGHT, *given, W4)


@pytest.mark.parametrize("seed", range(3))
def test_small_sink_logits_that_are_dropped_or_swapped_show_beside_4096_keys(seed):
    logits = np.random.default_rng(seed).uniform(-1, 1, (2, 1, 1))
    given = arrays(4096, heads=2, queries=1, width=64, dtype=np.float16)
    options = {"reference": exact(kernel(FULL, logit=logits)), "inputs": [0]}
    bb.assert_kernel(rounded_once(kernel(FULL, logit=logits)), *given, "full", **options)
    for wrong in (-np.inf, logits[::-1]):
        with pytest.raises(AssertionError, match="let a sink logit show"):
            bb.assert_kernel(rounded_once(kernel(FULL, logit=wrong)), *given, "full", **options)


def test_a_long_segment_with_no_query_shows_no_window():
    ids = np.repeat([0, 1], [60, 4])
    no_window = kernel(lambda h, i, j: FULL(h, i, j) & (ids[i] == ids[j]))
    with pytest.raises(ValueError, match="too short: in 4 positions"):
        bb.assert_kernel(no_window, *arrays(64, queries=1), "window(8)", segments=ids)


@pytest.mark.parametrize(
    ("inside", "outside"),
    [("bfloat16", "float32"), ("float16", "float32"), ("bfloat16", "float16")],
)
def test_a_kernel_that_rounds_more_coarsely_than_its_types_is_told_so(inside, outside):
    def f(*given):
        return rounded(exact(RIGHT)(*given), inside).astype(outside)

    with pytest.warns(UserWarning) as caught:
        bb.assert_kernel(f, *arrays(dtype=outside), W4)
    said = str(caught[0].message)
    assert f"returns {outside}, but {campaign.COARSER}" in said
    right = exact(RIGHT)(*arrays(dtype=outside))
    off = np.abs(f(*arrays(dtype=outside)) - right).max(3) / np.abs(right).max(3)
    size = float(re.search(r"([\d.]+)% on your own arrays", said)[1]) / 100
    assert off.max() / 2 < size < 1.1 * off.max()


@pytest.mark.parametrize(("dtype", "slope"), [("f2", 0.5), ("f4", 2)])
def test_a_bias_that_leaves_each_query_one_weight_is_no_fault(dtype, slope):
    layer, given = bb.Window(3, dilation=64), arrays(200, heads=1, width=32, dtype=dtype)
    f = kernel(
        lambda h, i, j: window(129)(h, i, j) & ((i - j) % 64 == 0),
        lambda s, i, j: s - slope * (i - j),
    )
    with pytest.warns(UserWarning, match="far edge is unchecked"):
        bb.assert_kernel(f, *given, layer, reference=f)
    itself = kernel(window(1))
    with pytest.raises(AssertionError, match="differs from softmax"):
        bb.assert_kernel(itself, *given, layer)
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_kernel(itself, *given, "window(3)", reference=itself)


def at_first(spoil):
    calls = []

    def lazy(*given):
        calls.append(given)
        return spoil(RIGHT(*given)) if len(calls) == 1 else RIGHT(*given)

    return lazy, calls


@pytest.mark.parametrize("reference", [None, RIGHT, "itself"])
@pytest.mark.parametrize(
    "spoil", [lambda x: 3 * x, np.zeros_like, lambda x: x * np.nan, lambda x: x * 1.01]
)
def test_a_kernel_that_is_wrong_only_in_its_first_call_fails_and_is_told_so(spoil, reference):
    (lazy, calls), given = at_first(spoil), arrays()
    with pytest.raises(AssertionError, match="(?s)^in its first call.*later calls are right"):
        bb.assert_kernel(lazy, *given, W4, reference=lazy if reference == "itself" else reference)
    assert all(ours is theirs for ours, theirs in zip(calls[0], given, strict=True))


def test_a_first_call_may_round_differently_and_is_not_blamed_for_a_fault_of_every_call():
    bb.assert_kernel(at_first(lambda x: np.nextafter(x, 0))[0], *arrays(), W4)
    with pytest.raises(AssertionError, match="^on random"):
        bb.assert_kernel(lambda *given: 3 * RIGHT(*given), *arrays(), W4)
