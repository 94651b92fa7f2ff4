"""What `assert_kernel` compares: the caller's arrays, far scores, and the denominator."""

import numpy as np
import pytest

import blindband as bb
from blindband.audit.kernel import answer
from blindband.tests.audit import kernels
from blindband.tests.audit.test_kernel import IN_16_BITS, RIGHT, W4, arrays, dots, kernel, window

pytestmark = pytest.mark.filterwarnings("error", IN_16_BITS)
SEEN = window(4)(0, *np.ogrid[:16, :16])


def with_scores(change):
    return kernel(window(4), lambda s, i, j: change(s))


ONLY_ON_SUCH_ARRAYS = {  # what q, k and v are multiplied by, and a kernel that noise finds right
    "sharp scores": ((6, 6, 1), with_scores(lambda s: s.clip(-30, 30))),
    "an outlier channel": (
        (1, np.r_[100, [1] * 7], 1), lambda q, k, v: RIGHT(q, k.clip(-40, 40), v)),
    "a massive token": (
        (1, 1, np.c_[[300] + [1] * 15]), lambda q, k, v: RIGHT(q, k, v.clip(-99, 99))),
    "a small v": ((1, 1, 1e-4), lambda q, k, v: RIGHT(q, k, v * (np.abs(v) > 1e-4))),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("name", ONLY_ON_SUCH_ARRAYS)
def test_a_fault_that_only_the_callers_arrays_show_is_placed(name, dtype):
    sizes, faulty = ONLY_ON_SUCH_ARRAYS[name]
    given = [(x * size).astype(dtype) for x, size in zip(arrays(), sizes, strict=True)]
    bb.assert_kernel(RIGHT, *given, W4)
    said = r"on your own arrays, the kernel differs .*\n  batch row 0, head \d: query \d+ is off"
    with pytest.raises(AssertionError, match=said):
        bb.assert_kernel(faulty, *given, W4, reference=RIGHT)
    with pytest.raises(AssertionError, match=said):
        bb.assert_kernel(faulty, *given, W4)


@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_large_scores_may_be_rounded_but_not_clamped(kind):
    def eager(limit):
        f = with_scores(lambda s: kernels.rounded(s, kind).clip(-limit, limit))
        return lambda *given: kernels.rounded(f(*given), kind)

    q, k, v = arrays(batch=8)
    assert np.abs(eager(np.inf)(5 * q, 5 * k, v) - RIGHT(5 * q, 5 * k, v)).max() > 0.003
    bb.assert_kernel(eager(np.inf), 5 * q, 5 * k, v, W4, reference=RIGHT)
    with pytest.raises(AssertionError, match="on your own arrays"):
        bb.assert_kernel(eager(30), 5 * q, 5 * k, v, W4, reference=RIGHT)


def test_a_difference_that_rounding_could_make_but_seldom_does_gets_a_warning():
    given = [kernels.rounded(x, "bfloat16") for x in arrays()]

    def f(q, k, v):
        times = 1.03 if np.array_equal(v, given[2]) else 1
        return kernels.rounded(times * RIGHT(q, k, v), "bfloat16")

    with pytest.warns(UserWarning, match="(?s)off by 3.*rounding could explain"):
        bb.assert_kernel(f, *given, W4, reference=RIGHT)


def test_among_thousands_of_rows_each_tie_that_rounding_breaks_is_put_down_to_rounding():
    def eager(q, k, v):
        return with_scores(lambda s: kernels.rounded(s, "bfloat16"))(q, k, v)

    q, k, v = arrays(batch=160)
    with pytest.raises(AssertionError, match="rounding could explain that: these arrays may need"):
        bb.assert_kernel(eager, 30 * q, 30 * k, v, W4, reference=RIGHT)


def without_the_maximum(q, k, v):
    e = np.where(SEEN, np.exp(dots(q, k).astype(np.float32)), 0)
    return e @ v / e.sum(3, keepdims=True)


def maximum_starts_at_0(q, k, v):
    s = np.where(SEEN, dots(q, k), -np.inf)
    e = np.exp(s - s.max(3, keepdims=True, initial=0))
    return e @ v / (e.sum(3, keepdims=True) + 1e-30)


@pytest.mark.parametrize("reference", [None, RIGHT])
@pytest.mark.parametrize(
    ("f", "said"),
    [(without_the_maximum, "near 120.*NaN"), (maximum_starts_at_0, "near -120.*off by 100%")],
)
def test_a_softmax_that_needs_bounded_scores_gets_a_warning(f, said, reference):
    with pytest.warns(UserWarning, match=f"(?s){said}"):
        bb.assert_kernel(f, *arrays(), W4, reference=reference)


def test_a_reference_that_overflows_is_said_to_have_left_arrays_uncompared():
    q, k, v = arrays()
    with pytest.warns(UserWarning, match="the reference is NaN") as caught:
        bb.assert_kernel(RIGHT, 9 * q, 9 * k, v, W4, reference=without_the_maximum)
    assert "for your own arrays" in str(caught[0].message)


def test_nan_from_finite_inputs_is_a_fault_with_a_place():
    def split(q, k, v):  # the second part has no allowed key for the first 8 queries
        s = np.where(SEEN, dots(q, k), -np.inf)[..., 8:]
        return RIGHT(q, k, v) + 0 * np.exp(s - s.max(3, keepdims=True)).sum(3, keepdims=True)

    with pytest.raises(
        AssertionError, match="random q, k and v\n  batch row 0, head 0: query 0 is"
    ):
        bb.assert_kernel(split, *arrays(), W4)
    q, k, v = arrays(batch=2)
    q[1, 2, 7] = 99 * k[1, 2, 7]
    with pytest.raises(AssertionError, match="own arrays\n  batch row 1, head 2: query 7 is NaN"):
        bb.assert_kernel(without_the_maximum, q, k, v, W4)


def test_any_one_masked_key_in_any_one_denominator_is_a_fault_whatever_the_reference():
    rng = np.random.default_rng(0)
    for _ in range(24):
        leak = np.zeros((2, 4, 16, 16), dtype=bool)
        leak[(rng.integers(2), rng.integers(4), *rng.choice(np.argwhere(~SEEN)))] = True
        slope, sink = rng.choice([0, 0.05]), rng.choice([0, 3])

        def f(q, k, v, leak=leak, slope=slope, sink=sink):
            e = np.exp(dots(q, k) + slope * np.arange(16))
            return e * SEEN / ((e * (SEEN | leak)).sum(3, keepdims=True) + sink) @ v

        b, h, i, j = np.argwhere(leak)[0]
        said = f"batch row {b}, head {h}: .* through k, e.g. query {i} moves with key {j},"
        for reference in (None, f):
            with pytest.raises(AssertionError, match=said):
                bb.assert_kernel(f, *arrays(batch=2), W4, reference=reference)


def test_a_masked_key_that_leaves_the_weights_summing_to_1_is_a_fault():
    def f(q, k, v):  # the last query's temperature follows key 0
        q = q.copy()
        q[:, :, -1] *= 1 + np.tanh(k[:, :, 0, :1]) / 2
        return RIGHT(q, k, v)

    with pytest.raises(AssertionError, match="query 15.* with key 0"):
        bb.assert_kernel(f, *arrays(), W4, reference=RIGHT)


UNUSUAL = {
    "key heads in turn": (kernel(window(4, 2), group=lambda h: h % 2), "wrong key head"),
    "a bias of log 2 on the sinks": (
        kernel(window(4, 2), lambda s, i, j: s + np.log(2) * (j < 2)), "counted twice"),
    "q is not read": (lambda q, k, v: kernel(window(4, 2))(1 + 0 * q, k, v), "not read"),
}  # fmt: skip


@pytest.mark.parametrize("name", UNUSUAL)
def test_what_a_reference_does_too_is_neither_a_fault_nor_named_as_a_cause(name):
    (f, cause), given, layer = UNUSUAL[name], arrays(groups=2), bb.Window(4, 2)
    bb.assert_kernel(lambda *x: f(*x), *given, layer, reference=f)
    for reference in (None, kernel(window(4, 2)), f):  # its own word excuses nothing
        with pytest.raises(AssertionError, match=cause):
            bb.assert_kernel(f, *given, layer, reference=reference)
    with pytest.raises(AssertionError, match="differs from the reference"):
        bb.assert_kernel(lambda *x: f(*x) / 2, *given, layer, reference=f)


def test_a_leak_between_batch_rows_that_is_too_faint_to_compare_is_still_a_fault():
    def f(q, k, v):
        return RIGHT(q, k, v + v[::-1] / 4096)

    with pytest.raises(AssertionError, match="wrong batch row"):
        bb.assert_kernel(f, *arrays(batch=2, dtype=np.float16), W4, reference=RIGHT)


def test_with_inputs_every_query_is_compared_or_a_warning_counts_them(monkeypatch):
    given, gate = arrays(n=600, heads=1), np.c_[np.where(np.arange(600) == 301, 0.5, 1)]
    with pytest.raises(AssertionError, match="query 301 is off by 50%"):
        bb.assert_kernel(lambda *x: gate * RIGHT(*x), *given, W4, inputs=[5])
    monkeypatch.setattr(answer, "PAIRS_A_HEAD", 6000)
    with pytest.warns(UserWarning, match=r"only \d+ of 600 queries were compared"):
        bb.assert_kernel(RIGHT, *given, W4, inputs=[5])
