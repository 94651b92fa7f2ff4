"""`assert_stream` on long sequences: faults far from any edge, and rounding that builds up."""

import re

import numpy as np
import pytest

import blindband as bb
from blindband.tests.audit import campaign, conversations
from blindband.tests.audit.conversations import halved, ring
from blindband.tests.audit.kernels import rounded
from blindband.tests.audit.test_stream import cache, noise

pytestmark = pytest.mark.filterwarnings("error", "ignore:the reach was checked")


@pytest.mark.parametrize("options", [{}, {"chunked": False}, {"chunked": False, "longest": 50}])
@pytest.mark.parametrize(
    ("w", "n", "when"),
    [
        (128, 400, lambda state, size: size == 1 and state.seen == 192),
        (300, 700, lambda state, size: state.decoded > 300 and state.seen == 600),
        (200, 400, lambda state, size: state.decoded == 128 and state.prompt > 1),
    ],
    ids=["spare slots are compacted", "a ring wraps again", "a count overflows"],
)
def test_with_a_stack_the_whole_sequence_is_still_decoded(w, n, when, options):
    x = noise(n)[:, :2]
    right = ring(w)(x, None)[0]
    with pytest.raises(AssertionError, match="is off by"):
        bb.assert_stream(
            ring(w, halved(when)), x, bb.Window(w), reference=lambda _: right, **options
        )


@pytest.mark.parametrize(
    ("kinds", "seed"),
    [(conversations.turnovers, k) for k in range(9)]
    + [(conversations.growing_buffers, k) for k in range(5)],
)
def test_naming_the_stack_loses_no_random_fault(kinds, seed):
    rng = np.random.default_rng(seed)
    w = int(rng.integers(520, 700))
    _, spoil = campaign.in_turn(kinds(rng, w), seed)
    with pytest.raises(AssertionError, match="two ways to feed x"):
        bb.assert_stream(ring(w, spoil), noise(w + 510)[:, :2], bb.Window(w))


def test_a_fault_that_needs_a_real_prompt_and_lies_far_from_the_edge_is_found_with_a_stack():
    step = ring(300, halved(lambda state, size: state.prompt > 10 and state.seen == 100))
    with pytest.raises(AssertionError, match="output 100 is off"):
        bb.assert_stream(step, noise(700)[:, :2], "window(300)")


@pytest.mark.parametrize("seed", range(6))
def test_a_stack_only_adds_to_the_ways_that_a_step_is_fed(seed):
    rng = np.random.default_rng(seed)
    unit, w = int(rng.choice([1, 1, 2])), int(rng.integers(4, 200))
    n = unit * int(rng.integers(w + 2, 300))
    options = {"multiple_of": unit, "chunked": seed % 3 > 0}
    options |= {"longest": int(rng.integers(8, n))} if seed % 2 else {}

    def beginnings_fed(stack):
        seen, right = set(), ring(w)

        def step(x, state):
            history, inner = state or (0, None)
            seen.add(history := hash((history, len(x))))
            out, inner = right(x, inner)
            return out, (history, inner)

        bb.assert_stream(step, noise(n)[:, :2], stack, atol=1e-9, **options)
        return seen

    assert beginnings_fed(None) <= beginnings_fed(bb.Window(w))


def log_scan(state_off=0.0):
    """h = (1 - z)·h + z·y in float32. Several tokens go by cumulative sums of logarithms."""

    def step(x, h):
        z, y = 1 / (1 + np.exp(-x[:, :4])), np.exp(x[:, 4:] / 2)
        h = np.ones(4, "f4") if h is None else h * np.float32(1 + state_off)
        if len(x) == 1:
            out = (1 - z) * h + z * y
        else:
            decay = np.log1p(-z).cumsum(0, dtype="f8").astype("f4")
            terms = np.vstack([np.log(h), np.log(z * y) - decay])
            out = np.exp(decay + np.logaddexp.accumulate(terms)[1:])
        return out, out[-1]

    return step


def test_what_a_scans_own_rounding_explains_is_a_warning_and_a_wrong_state_is_not():
    x, options = noise(2048, "f4"), {"chunked": False}
    with pytest.warns(UserWarning, match="(?s)two ways.*rounding could explain.*atol="):
        bb.assert_stream(log_scan(), x, **options)
    with pytest.raises(AssertionError, match="output 1 is off"):
        bb.assert_stream(log_scan(state_off=0.005), x, **options)
    with pytest.raises(AssertionError, match="is off by"):  # the caller's own limit is kept to
        bb.assert_stream(log_scan(), x, atol=1e-5, **options)
    with pytest.warns(UserWarning) as caught:
        bb.assert_stream(log_scan(), x, longest=1, reference=lambda x: log_scan()(x, None)[0])
    assert "than the reference, which rounding could explain" in str(caught[0].message)


def test_rounding_is_measured_in_a_sum_so_large_that_one_rounding_of_x_leaves_it_as_it_was():
    def step(x, state):
        return (x + np.float32(3000) - np.float32(3000) if len(x) > 1 else x), state

    with pytest.warns(UserWarning, match="rounding could explain"):
        bb.assert_stream(step, noise(8, "f4"))


def test_a_state_that_is_half_a_percent_off_fails_where_the_scan_sways_most():
    def step(x, state):
        seen, h = state or (0, None)
        out, h = log_scan(state_off=0.005 if seen == 2040 else 0.0)(x, h)
        return out, (seen + len(x), h)

    with pytest.raises(AssertionError, match="output 2040 is off"):
        bb.assert_stream(step, noise(2048, "f4"), chunked=False)


@pytest.mark.parametrize(("state_off", "is_near"), [(0.0, True), (0.5, False)])
def test_on_token_ids_a_failure_that_16_bits_could_explain_names_atol(state_off, is_near):
    table, ids = noise(50, "f4"), np.random.default_rng(0).integers(50, size=2048)
    with pytest.raises(AssertionError) as caught:
        bb.assert_stream(lambda x, h: log_scan(state_off)(table[x], h), ids, chunked=False)
    assert ("judged in float32" in str(caught.value)) == is_near
    assert ("atol=" in str(caught.value)) == is_near


@pytest.mark.parametrize("has_reference", [False, True])
def test_a_step_that_rounds_to_16_bits_inside_is_told_an_amount_that_would_pass(has_reference):
    def step(x, state):
        return (rounded(x, "bfloat16").astype("f4") if len(x) == 1 else x) / 3, state

    x = noise(dtype="f4")
    options = {"longest": 1, "reference": lambda x: x / 3} if has_reference else {}
    with pytest.raises(AssertionError, match="judged in float32.*16-bit.*atol=") as caught:
        bb.assert_stream(step, x, **options)
    amount = float(re.search("by up to (.*?),", str(caught.value))[1])
    bb.assert_stream(step, x, atol=1.1 * amount, **options)
    with pytest.raises(AssertionError) as caught:
        bb.assert_stream(step, x, atol=0.9 * amount, **options)
    assert "16-bit" not in str(caught.value)


def test_16_bits_are_not_offered_for_integers_or_where_they_were_measured():
    def off_by_7_percent(finish):
        return lambda x, is_resumed: (finish(x * (1.07 if is_resumed else 1)), True)

    for finish in (lambda x: (1000 * x).astype(int), lambda x: rounded(x, "bfloat16")):
        with pytest.raises(AssertionError, match="is off by") as caught:
            bb.assert_stream(off_by_7_percent(finish), noise(dtype="f4"))
        assert "16-bit" not in str(caught.value)


def test_a_reference_in_16_bits_is_told_what_could_pass():
    def reference(x):
        return rounded(1.04 * x, "bfloat16")

    with pytest.warns(UserWarning, match="^the reference computes in bfloat16.*under 5% off"):
        bb.assert_stream(lambda x, state: (x, state), noise(dtype="f4"), reference=reference)
    bb.assert_stream(lambda x, state: (x, state), noise(dtype="f4"), reference=reference, atol=1)


@pytest.mark.parametrize("seed", range(4))
def test_a_prompt_is_cut_at_the_windows_own_size_as_well_as_with_its_sinks(seed):
    rng = np.random.default_rng(seed)
    w, sinks = (int(rng.integers(70, 120)), int(rng.integers(3, 9))) if seed else (100, 4)
    window = bb.Window(w, sinks)

    def spoilt_after(prompt):
        def step(x, state):
            first, kept = state or (len(x), x[:0])
            seen = np.concatenate([kept, x])
            at = np.arange(len(seen))
            out = window.allows(at[-len(x) :, None], at) @ seen
            return out * (0.15 if state and first == prompt else 1), (first, seen)

        return step

    for prompt in (w, w + sinks):
        with pytest.raises(AssertionError, match=f"fed {prompt} tokens, then"):
            bb.assert_stream(spoilt_after(prompt), noise(220)[:, :1], window, chunked=False)


def test_a_step_in_16_bits_is_told_what_could_pass():
    with pytest.warns(UserWarning, match="computes in float16, so a cache that is under 1.5% off"):
        bb.assert_stream(cache(), noise(dtype="f2"))
    bb.assert_stream(cache(), noise(dtype="f2"), atol=0.05)


def test_a_router_that_a_nudge_flips_at_one_token_excuses_no_later_output():
    x = noise(dtype="f4")
    x[3, 1] = x[3, 0]

    def step(chunk, start):
        routed = np.where(chunk[:, :1] >= chunk[:, 1:2], chunk, -chunk)
        return routed * (1.0005 if start == 9 else 1), (start or 0) + len(chunk)

    with pytest.raises(AssertionError, match="output 9 is off"):
        bb.assert_stream(step, x)


@pytest.mark.parametrize(
    ("dtype", "share", "is_excused"),
    [("f4", 0.0009, True), ("f4", 0.0012, False), ("f2", 0.09, True), ("f2", 0.11, False)],
)
def test_rounding_excuses_nothing_past_the_ceiling_though_a_nudge_flips_a_router(
    dtype, share, is_excused
):
    x = noise(dtype=dtype)
    x[:, 1] = x[:, 0]  # a tie between two experts, at every token

    def step(chunk, is_resumed):
        routed = np.where(chunk[:, :1] >= chunk[:, 1:2], chunk, -chunk)
        return routed * (1 + share if is_resumed else 1), True

    if is_excused:
        with pytest.warns(UserWarning) as caught:
            bb.assert_stream(step, x)
        assert "rounding could explain" in str(caught[0].message)
    else:
        with pytest.raises(AssertionError, match="is off by"):
            bb.assert_stream(step, x)
