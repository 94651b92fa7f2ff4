"""The audit at the sizes that users bring, and its promise of 10%."""

import warnings

import numpy as np
import pytest

import blindband as bb
from blindband.tests.audit import campaign, conversations, kernels
from blindband.tests.audit.kernels import rounded
from blindband.tests.audit.test_kernel import IN_16_BITS

pytestmark = pytest.mark.filterwarnings("error", IN_16_BITS)


def decode_arrays(n, batch=1, width=32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(batch, 1, 1, width), *[(batch, 1, n, width)] * 2]
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def decode(kind, counts=1.0):
    """One query a batch row, which counts each key that many times."""

    def kernel(q, k, v):
        s = q @ k.swapaxes(2, 3) / np.float32(q.shape[3] ** 0.5)
        s = np.where(counts, s, -np.inf)
        e = np.exp(s - s.max(3, keepdims=True)) * np.float32(counts)
        return rounded(e @ v / e.sum(3, keepdims=True), kind).astype(np.float32)

    return kernel


def only_on(given, kernel, spoil):
    """The kernel, with its output spoilt for these values and no others."""

    def spoilt(*arrays):
        out = kernel(*arrays)
        return spoil(out) if all(map(np.array_equal, arrays, given)) else out

    return spoilt


def said(*args, **options):
    """What assert_kernel raises, or else warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            bb.assert_kernel(*args, **options)
        except AssertionError as error:
            return str(error)
    return "\n".join(str(warning.message) for warning in caught)


def a_few_thousand_keys(rng):
    batch, n, queries = kernels.pick(rng, 1, 3), int(rng.integers(2048, 4096)), 2
    options, ids, ends = kernels.long_layout(rng, batch, n, queries)
    return (batch, 1, 1, queries, n, 16), bb.Full(), (options | {"inputs": [0]}, ids, ends)


@pytest.mark.parametrize("seed", range(24))
def test_a_row_that_is_15_percent_off_on_the_callers_arrays_alone_fails(seed):
    rng = np.random.default_rng(seed)
    right = kernels.right_case(rng, kernels.short_setting if seed % 3 else a_few_thousand_keys)
    reference = None if right.is_plain and seed % 2 else right.reference()
    answer = right.reference()(*right.arrays)
    sizes = np.abs(answer).max(axis=3)
    rows = np.argwhere(sizes > 100 * np.finfo(answer.dtype).tiny)
    smallest = rows[sizes[tuple(rows.T)].argmin()]
    row = tuple(kernels.pick(rng, smallest, rng.choice(rows)))

    def spoil(out):
        out[row] = answer[row]
        out[row][rng.integers(out.shape[3])] += rng.choice([-0.15, 0.15]) * sizes[row]
        return out

    once = spoil(right(*right.arrays))
    faulty = only_on(right.arrays, right, lambda out: once)
    with pytest.raises(AssertionError, match=r"on your own arrays.*\n.* is off by [\d.e+]+% of"):
        bb.assert_kernel(faulty, *right.arrays, right.layer, reference=reference, **right.options)


def test_a_difference_over_10_percent_that_rounding_explains_fails_and_says_so():
    q, k, v = (x.astype(np.float16) for x in decode_arrays(16))
    q[..., 0], k[..., 0] = 90, 90  # scores near 1,400, which float16 holds to within 1
    right = decode("float16")

    def exact(*given):
        return right(*(x.astype(np.float32) for x in given))

    faulty = only_on((q, k, v), exact, lambda out: 1.12 * out)
    with pytest.raises(AssertionError, match="off by 12% of its size\n  rounding could explain"):
        bb.assert_kernel(faulty, q, k, v, "full", reference=exact)


@pytest.mark.parametrize(("kind", "times"), [("float32", 0), ("bfloat16", 0.8)])
def test_wrong_outputs_against_128k_keys_fail(kind, times):
    given, right = decode_arrays(2**17), decode(kind)
    faulty = only_on(given, right, lambda out: times * out)
    with pytest.raises(AssertionError, match=r"own arrays.*\n.*query 0 \(position 131071\) is off"):
        bb.assert_kernel(faulty, *given, "full", inputs=[0], reference=right)


def test_a_long_context_excuses_no_more_than_the_rounding_of_positions_that_was_seen():
    given, right, at = decode_arrays(2**15), decode("float32"), np.c_[: 2**15]
    faulty = only_on(given, right, lambda out: 1.0015 * out)
    assert "off by 0.15% of" in said(faulty, *given, "full", inputs=[0], reference=right)

    def with_rope(dtype):
        angle = at.astype(dtype) * (3 * 0.9 ** np.arange(16)).astype(dtype)
        turn = np.exp(1j * angle).astype(np.complex64)
        return lambda q, k, v: right(q, (k.view(np.complex64) * turn).view(np.float32), v)

    given[0] *= 3
    coarse, fine = with_rope("f4")(*given), with_rope("f8")(*given)
    assert np.abs(coarse - fine).max() > 1e-3 * np.abs(fine).max()
    bb.assert_kernel(with_rope("f4"), *given, "full", inputs=[0], reference=with_rope("f8"))
    faulty = only_on(given, with_rope("f8"), lambda out: 1.002 * out)
    assert "off by 0.2% of" in said(faulty, *given, "full", inputs=[0], reference=with_rope("f8"))


def test_weights_that_all_vanish_at_k_0_are_a_fault_if_the_references_do_not():
    def flushing(q, k, v):  # float16's least normal number is more than 1/n
        e = np.exp(q @ k.swapaxes(2, 3) / np.float32(32**0.5))
        weights = e / e.sum(3, keepdims=True)
        return weights * (weights > 6e-5) @ v

    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_kernel(
            flushing, *decode_arrays(2**15), "full", inputs=[0], reference=decode("f4")
        )


def test_short_rows_of_a_ragged_batch_do_not_set_the_size_of_a_long_one():
    given, lengths = decode_arrays(8192, batch=4), np.array([16, 16, 16, 8192])
    right = decode("bfloat16", np.arange(8192) < lengths[:, None, None, None])
    options = {"lengths": lengths, "inputs": [0], "reference": right}
    bb.assert_kernel(right, *given, "full", **options)
    faulty = only_on(given, right, lambda out: out * np.reshape([1, 1, 1, 0.7], (4, 1, 1, 1)))
    with pytest.raises(AssertionError, match="batch row 3, .* off by 30%"):
        bb.assert_kernel(faulty, *given, "full", **options)


def test_a_views_own_output_meets_the_answer():
    q, k, v = decode_arrays(64)
    q, k, right = 4 * q, np.repeat(4 * k, 2, axis=3)[..., ::2], decode("bfloat16")

    def kernel(q, k, v):
        return right(q, k, v) * (1 if k.flags.c_contiguous else 0.7)

    assert "is off by 30%" in said(kernel, q, k, v, "full", reference=right)


@pytest.mark.parametrize("seed", range(6))
def test_a_sample_of_keys_loses_no_page(seed):
    rng, n = np.random.default_rng(seed), 2**15
    given, right, counts = decode_arrays(n, seed=seed), decode("bfloat16"), np.ones(n)
    page = 16 * rng.integers(1, n // 16) + np.arange(16)
    order = np.arange(n)
    order[page] -= 16
    counts[page] = 2 * (seed % 2)
    faulty, phrase = [
        (decode("bfloat16", counts), "missing past: 16 pairs|twice"),
        (lambda q, k, v: right(q, k, v[:, :, order]), "missing past"),
        (lambda q, k, v: right(q, k[:, :, order], v), "another key's k|k is not read"),
    ][seed % 3]
    with pytest.raises(AssertionError, match=phrase):
        bb.assert_kernel(faulty, *given, "full", inputs=[5])


@pytest.mark.parametrize("seed", range(3))
def test_a_fault_that_only_a_conversation_shows_is_found_with_a_window_of_1024(seed):
    rng = np.random.default_rng(seed)
    _, spoil = campaign.in_turn(conversations.faults(rng, 1024), seed)
    with pytest.raises(AssertionError, match="calls of 1 token.*is off by"):
        bb.assert_stream(conversations.ring(1024, spoil), rng.standard_normal((1124, 2)))


def test_a_window_of_any_size_fills_during_decoding_before_a_second_turn():
    x = np.random.default_rng(0).standard_normal((400, 2))
    for w in (45, 180, 391):
        with pytest.raises(AssertionError, match="is off by"):
            bb.assert_stream(conversations.ring(w, conversations.out_of_order(w)), x)
    bb.assert_stream(conversations.ring(180), x)


def test_a_conversation_has_a_third_turn():
    def is_third(state, size):
        return size > 20 and state.decoded and max(state.turns, default=0) > 20

    step = conversations.ring(64, conversations.halved(is_third))
    with pytest.raises(AssertionError, match="is off by"):
        bb.assert_stream(step, np.random.default_rng(0).standard_normal((200, 2)))


def test_decoding_goes_on_long_after_a_real_prompt_with_chunked_false_too():
    step = conversations.ring(64, conversations.late_in_decoding(prompt=32, token=299))
    with pytest.raises(AssertionError, match="then 300 calls of 1 token"):
        bb.assert_stream(step, np.random.default_rng(0).standard_normal((400, 2)), chunked=False)


def test_a_few_roundings_of_float16_at_128k_keys_are_no_news():
    def eager(q, k, v):  # its weights, near 1/n, are subnormal
        s = q.astype("f4") @ k.astype("f4").swapaxes(2, 3) / np.float32(q.shape[3] ** 0.5)
        e = np.exp(s - s.max(3, keepdims=True))
        weights = (e / e.sum(3, keepdims=True)).astype("f2")
        return (weights.astype("f4") @ v.astype("f4")).astype("f2")

    given = [x.astype("f2") for x in decode_arrays(2**17, width=16)]
    assert said(eager, *given, "full", inputs=[0]) == ""
