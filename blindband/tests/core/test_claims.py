"""The claims that go beyond the lesson's, on the tiled Jacobian."""

import numpy as np
import pytest

import blindband as bb
from blindband.core import exact, tiled_jacobian
from blindband.tests.oracle import intervals

N, STREAMING = 256, bb.Window(8, sinks=4)


def measured(stack, n=N, position=-1, **options):
    """Where the Jacobian is not exactly zero."""
    return intervals(bb.influence(stack, n, position, **options) != 0.0)


def outputs(stack, x):
    for layer, weights in zip(stack, tiled_jacobian.draw(len(stack), 1, seed=0)[1], strict=True):
        x = tiled_jacobian.forward(layer, x, weights)
    return x


def noise(n, seed):
    return np.random.default_rng(seed).standard_normal((n, tiled_jacobian.D))


@pytest.mark.parametrize("n", [16, 64, 256, 1000])
@pytest.mark.parametrize("depth", [1, 8, 36])
def test_the_band_grows_with_the_context_and_shrinks_with_depth(n, depth):
    width = (bb.influence([STREAMING] * depth, n) == 0.0).sum()
    assert width == max(0, (n - 1) - 7 * depth - 4)


@pytest.mark.parametrize("depth", [1, 4, 40])
def test_a_sink_depends_on_nothing_after_it(depth):
    x, stack = noise(32, seed=1), [STREAMING] * depth
    for sink in range(4):
        assert measured(stack, 32, sink) == [(0, sink)]
        other = np.concatenate([x[: sink + 1], noise(31 - sink, seed=2)])
        assert (outputs(stack, other)[sink] == outputs(stack, x)[sink]).all()


def test_replacing_the_edge_token_changes_the_output():
    x, stack = noise(N, seed=1), [STREAMING] * 2
    other = np.concatenate([x[:241], noise(1, seed=2), x[242:]])
    assert (outputs(stack, other)[-1] != outputs(stack, x)[-1]).all()


def test_evicting_the_middle_gives_the_same_outputs_as_keeping_the_whole_cache():
    x, weights = tiled_jacobian.draw(3, 80, seed=0)
    caches, decoded = [[], [], []], []
    for h in x:  # one token at a time, with no mask at all
        for cache, (wq, wk, wv) in zip(caches, weights, strict=True):
            u = h / np.sqrt((h * h).mean() + 1e-6)
            cache.append((u @ wk, u @ wv))
            del cache[4:-8]
            keys, values = np.swapaxes(cache, 0, 1)
            e = np.exp(keys @ (u @ wq) / 4)
            h = h + e @ values / e.sum()
        decoded.append(h)
    assert [len(cache) for cache in caches] == [12, 12, 12]
    np.testing.assert_allclose(decoded, outputs([STREAMING] * 3, x), rtol=0, atol=1e-12)


def test_strides_or_dilations_close_it_with_no_all_to_all_layer():
    strided = bb.Window(8, sinks=4, stride=64)
    assert measured([strided] * 9) != measured([strided] * 10) == [(0, 255)]
    assert measured([bb.Window(2, dilation=2**k) for k in range(8)]) == [(0, 255)]


@pytest.mark.parametrize("scale", [1, 8])
def test_rope_scaling_changes_the_magnitudes_and_never_the_support(scale):
    stack = [STREAMING] * 8
    assert measured(stack, rope=scale) == [(0, 3), (199, 255)]
    for other in (None, 2):
        assert not np.allclose(
            bb.influence(stack, N, rope=scale), bb.influence(stack, N, rope=other)
        )


def test_the_middle_of_an_untrained_full_stack_is_weak_but_never_zero():
    influence = np.mean([bb.influence([bb.Full()] * 8, 128, seed=s) for s in range(6)], axis=0)
    middle = influence[32:96].mean()
    assert influence.min() > 0.0
    assert influence[:8].mean() > 4 * middle and influence[-1] > 4 * middle
    assert influence[-9:-1].mean() < 1.5 * middle  # no recency arm


CORNERS = {  # w, S, L, n, i
    "w=1": (1, 2, 3, 20, 19),
    "S=0": (4, 0, 3, 20, 19),
    "i<S": (3, 6, 2, 20, 2),
    "w>n": (30, 2, 2, 20, 19),
    "n=1": (3, 2, 2, 1, 0),
    "just-touching": (4, 4, 2, 11, 10),
    "one-apart": (4, 4, 2, 12, 11),
}
SIZES = np.random.default_rng(0).integers([1, 0, 1, 1], [20, 8, 7, 200], (40, 4)).tolist()
RANDOM = {f"random-{k}": (w, s, depth, n, 3 * n // 4) for k, (w, s, depth, n) in enumerate(SIZES)}


@pytest.mark.parametrize("case", CORNERS | RANDOM)
def test_formula_exact_route_and_jacobian_agree(case):
    w, sinks, depth, n, i = (CORNERS | RANDOM)[case]
    stack = [bb.Window(w, sinks=sinks)] * depth
    formula = [tuple(pair) for pair in exact.formula(w, sinks, depth, i).tolist()]
    assert formula == bb.reach(stack, n, i) == measured(stack, n, i)
