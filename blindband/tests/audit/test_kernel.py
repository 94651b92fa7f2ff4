import numpy as np
import pytest

import blindband as bb

pytestmark = pytest.mark.filterwarnings("error")
BY_HEAD = np.array([2, 4, 8, 16])
PACKED = np.array([0] * 7 + [1] * 9)


def arrays(n=16, heads=4, groups=None, queries=None, batch=1, width=8, dtype=np.float32):
    rng = np.random.default_rng(0)
    q, kv = (batch, heads, queries or n, width), (batch, groups or heads, n, width)
    return [rng.standard_normal(shape).astype(dtype) for shape in (q, kv, kv)]


def kernel(times, scores=lambda s, i, j: s, group=None, slots=slice(None), logit=-np.inf):
    """Somebody's attention. times(h, i, j) says how many times query i counts key j."""

    def f(q, k, v):
        heads, n = np.arange(q.shape[1]), k.shape[2]
        shared = group(heads) if group else heads * k.shape[1] // len(heads)
        k, v = k[slots][:, shared], v[slots][:, shared]
        i, j = np.arange(n - q.shape[2], n)[:, None], np.arange(n)
        counted = times(heads[:, None, None], i, j)
        s = np.where(counted, scores(q @ k.swapaxes(2, 3) / 4, i, j), -1e4).astype(q.dtype)
        top = s.max(3, keepdims=True)
        e = np.exp(s - top) * counted.astype(q.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            return e / (e.sum(3, keepdims=True) + np.exp(logit - top)) @ v

    return f


def window(w, sinks=0):
    return lambda h, i, j: (j <= i) & ((i - j < w) | (j < sinks))


def by_head(h, i, j):
    return (j <= i) & (i - j < BY_HEAD[h])


def packed(h, i, j):
    return window(4)(h, i, j) & (PACKED[i] == PACKED[j])


def late_mask(allowed):
    """Normalises over the keys that `allowed` gives, and only then applies the window."""

    def f(q, k, v):
        i, j = np.ogrid[:16, :16]
        e = np.exp(q @ k.swapaxes(2, 3) / 4) * allowed(i, j)
        seen = window(4)(0, i, j)
        return e / e.sum(3, keepdims=True) * seen @ v

    return f


FAULTS = {  # the layer, the arrays, the right kernel, the faulty one, what the message must say
    "one head too narrow": (
        bb.Window(4), {}, kernel(window(4)), kernel(lambda h, i, j: window(4 - (h == 2))(h, i, j)),
        ["batch row 0, head 2:", "query 3 does not read key 0", "as window(3), expected window(4)"],
    ),
    "the mask of head 0 sent to all": (
        bb.Mask(lambda b, h, q, kv: by_head(h, q, kv), heads=4), {"n": 64},
        kernel(by_head), kernel(window(2)),
        ["head 1 (and 2 more of 4)", "query 2 does not read key 0", "pattern of head 0"],
    ),
    "wrong key head": (
        bb.Window(4), {"groups": 2}, kernel(window(4)), kernel(window(4), group=lambda h: h % 2),
        ["head 2: wrong key head", "query 0 reads key 0 of batch row 0, key head 0", "key head 1"],
    ),
    "wrong key head, in k alone": (
        bb.Full(), {"groups": 2}, kernel(window(99)),
        lambda q, k, v: kernel(window(99))(q, k[:, ::-1], v),
        ["head 2: wrong key head", "moves with q or k"],
    ),
    "another row's cache slot": (
        bb.Window(4), {"batch": 2}, kernel(window(4)), kernel(window(4), slots=[0, 0]),
        ["batch row 1, head 0: wrong batch row", "query 0 reads key 0 of batch row 0"],
    ),
    "a short query aligned top-left": (
        bb.Window(6), {"queries": 4}, kernel(window(6)),
        kernel(lambda h, i, j: window(6)(h, i - 12, j)),
        ["query 0 reads [0, 0], expected [7, 12]", "top-left"],
    ),
    "a key counted twice": (
        bb.Window(4, sinks=2), {}, kernel(window(4, 2)),
        kernel(lambda h, i, j: 1 * window(4)(h, i, j) + window(0, 2)(h, i, j)),
        ["head 0: a key is counted twice in rows [2, 4]", "query 2 reads key 0 twice"],
    ),
    "sinks dropped while decoding": (
        bb.Window(4, sinks=2), {"queries": 1, "n": 999, "width": 64}, kernel(window(4, 2)),
        kernel(window(4)), ["missing past: 2 pairs", "as window(4), expected window(4, sinks=2)"],
    ),
    "the diagonal one too far": (
        bb.Full(), {}, kernel(window(99)), kernel(lambda h, i, j: j <= i + 1),
        ["future leak: 15 pairs, e.g. query 0 reads key 1"],
    ),
    "the future in the denominator": (
        bb.Window(4), {}, late_mask(lambda i, j: window(4)(0, i, j)),
        late_mask(lambda i, j: i - j < 4), ["future leak through q or k"],
    ),
    "evicted keys in the denominator": (
        bb.Window(4), {}, kernel(window(4)), late_mask(lambda i, j: j <= i),
        ["leak from masked positions through q or k"],
    ),
}  # fmt: skip


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named_and_the_right_version_passes(name, dtype):
    layer, sizes, right, faulty, phrases = FAULTS[name]
    q, k, v = arrays(**sizes, dtype=dtype)
    bb.assert_kernel(right, q, k, v, layer)
    with pytest.raises(AssertionError) as caught:
        bb.assert_kernel(faulty, q, k, v, [layer])
    for phrase in phrases:
        assert phrase in str(caught.value)


def test_placeholder_zeros_hide_no_fault():
    layer, sizes, _, faulty, _ = FAULTS["wrong key head, in k alone"]
    with pytest.raises(AssertionError, match="wrong key head"):
        bb.assert_kernel(faulty, *map(np.zeros_like, arrays(**sizes)), layer)


def test_the_weights_are_read_whole_and_exactly():
    q, k, v = arrays(n=19, groups=2, queries=5, batch=2, dtype=np.float64)
    expected = np.tile(by_head(np.arange(4)[:, None, None], *np.ogrid[14:19, :19]), (2, 1, 1, 1))
    expected = expected / expected.sum(3, keepdims=True)
    assert (bb.probe_kernel(kernel(by_head), q, k, v) == expected).all()
    some = bb.probe_kernel(kernel(by_head), q, k, v, inputs=[3, -1])
    assert (some == expected * np.isin(np.arange(19), [3, 18])).all()


@pytest.mark.parametrize(("inputs", "reads"), [(None, 100 / 16), ([0, 50], 1)])
def test_calls_are_few_and_the_arrays_are_left_unchanged(inputs, reads):
    calls, (q, k, v) = [], arrays(n=100, groups=2, batch=3, width=16)

    def scribbler(*given):
        calls.append(1)
        out = kernel(window(40))(*given)
        for x in given:
            x[:] = 7
        return out

    bb.assert_kernel(scribbler, q, k, v, bb.Window(40), inputs=inputs)
    assert len(calls) <= reads + 3 * 2 + 8
    assert all(map(np.array_equal, (q, k, v), arrays(n=100, groups=2, batch=3, width=16)))


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
@pytest.mark.parametrize(
    "options",
    [
        {"scores": lambda s, i, j: s - 0.3 * (i - j)},
        {"scores": lambda s, i, j: s + np.sin(i * j)},
        {"scores": lambda s, i, j: 2 * np.tanh(s / 2)},
        {"logit": 1.5},
    ],
    ids=["alibi", "bias", "soft cap", "sink logit"],
)
def test_what_changes_weights_but_not_the_pattern_passes(options, dtype):
    bb.assert_kernel(kernel(window(4, 2), **options), *arrays(dtype=dtype), bb.Window(4, sinks=2))


def test_a_bias_that_underflows_is_a_warning_and_excuses_nothing_nearer():
    def steep(w):
        return kernel(window(w), scores=lambda s, i, j: s - 2.0 * (i - j))

    with pytest.warns(UserWarning, match="far edge is unchecked"):
        bb.assert_kernel(steep(90), *arrays(n=100), bb.Window(90))
    with pytest.raises(AssertionError, match="missing past"):
        bb.assert_kernel(steep(20), *arrays(n=100), bb.Window(90))


def test_segments_may_be_packed_or_padded_row_by_row():
    bb.assert_kernel(kernel(packed), *arrays(), bb.Window(4), segments=PACKED)
    with pytest.raises(AssertionError, match="between segments: 6 pairs, e.g. query 7 reads key 4"):
        bb.assert_kernel(kernel(window(4)), *arrays(), bb.Window(4), segments=PACKED)

    start = np.array([0, 3])[:, None, None, None]
    ids = np.where(np.arange(16) < start[:, 0, 0], -1, 0)
    right = kernel(lambda h, i, j: window(4, 1)(h, i - start, j - start) & (j >= start))
    bb.assert_kernel(right, *arrays(batch=2), bb.Window(4, sinks=1), segments=ids)  # NaN rows
    with pytest.raises(AssertionError, match=r"(?s)batch row 1, head 0.*leak from padding"):
        bb.assert_kernel(kernel(window(4, 1)), *arrays(batch=2), bb.Window(4, 1), segments=ids)


def test_a_mask_may_differ_by_batch_row_and_head_and_be_two_sided():
    array = np.random.default_rng(0).random((2, 4, 16, 16)) < 0.3
    f = kernel(lambda h, i, j: array)
    bb.assert_kernel(f, *arrays(batch=2), bb.Mask(array))
    bb.assert_kernel(f, *arrays(batch=2), bb.Mask(lambda b, h, q, kv: array[b, h, q, kv], heads=4))
    with pytest.raises(AssertionError, match="batch row 1, head 0"):
        bb.assert_kernel(f, *arrays(batch=2), bb.Mask(array[:1]))


def test_inputs_that_every_query_reads_get_a_warning():
    with pytest.warns(UserWarning, match="no output is blind"):
        bb.assert_kernel(kernel(window(4)), *arrays(), bb.Window(4), inputs=[14])


RIGHT, W4 = kernel(window(4)), bb.Window(4)


def swapped(**sizes):
    return [x.swapaxes(1, 2) for x in arrays(**sizes)]


def turned(q, k, v):
    return kernel(window(99))(*(x.swapaxes(1, 2) for x in (q, k, v))).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("f", "given", "layer", "options", "cause"),
    [
        (RIGHT, swapped(), W4, {}, "too short.*swapped"),
        (RIGHT, swapped(groups=2), W4, {}, "swapped"),
        (RIGHT, swapped(queries=3), W4, {}, "swapped"),
        (turned, swapped(), bb.Full(), {}, "swapped"),
        (lambda *x: RIGHT(*x).swapaxes(1, 2), arrays(), W4, {}, "swapped"),
        (RIGHT, arrays(groups=3), W4, {}, "do not divide the query heads$"),
        (RIGHT, [x[0] for x in arrays()], W4, {}, "q must be floats of shape"),
        (RIGHT, arrays(dtype=int), W4, {}, "floats"),
        (lambda *x: (RIGHT(*x), 0), arrays(), W4, {}, "one array.*tuple"),
        (lambda *x: RIGHT(*x) * np.nan, arrays(), W4, {}, "NaN"),
        (lambda *x: RIGHT(*x) * np.random.random(), arrays(), W4, {}, "not repeatable"),
        (RIGHT, arrays(), W4, {"segments": [0] * 15}, "one id a position"),
        (RIGHT, arrays(), W4, {"segments": np.arange(16) // 4}, "longest segment is too short"),
        (RIGHT, arrays(), bb.Window(16), {}, "too short.*Use 17"),
        (RIGHT, arrays(), [W4, W4], {}, "one Window"),
        (RIGHT, arrays(), bb.Mask(lambda b, h, q, kv: kv <= q, heads=3), {}, "heads"),
    ],
)
def test_bad_input_is_a_value_error_that_names_the_cause(f, given, layer, options, cause):
    with pytest.raises(ValueError, match=cause):
        bb.assert_kernel(f, *given, layer, **options)
