"""The hand-written backward pass against PyTorch and JAX."""

import numpy as np
import pytest
import torch

import blindband as bb
from blindband.core import tiled_jacobian
from blindband.tests import oracle
from peers import twins


def rotated(x, scale):
    if scale is None:
        return x
    angle = torch.tensor(np.arange(len(x))[:, None] / scale / 10_000 ** (np.arange(8) / 8))
    a, b, cos, sin = x[:, 0::2], x[:, 1::2], angle.cos(), angle.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], 2).flatten(1)


def mixer(layer, n, rope):
    mask, lag = oracle.mask(layer, n), np.abs(np.subtract.outer(range(n), range(n)))
    if isinstance(layer, bb.SSM | bb.Conv):
        kernel = mask * layer.a**lag if isinstance(layer, bb.SSM) else mask / layer.k
        return lambda q, k, v: torch.tensor(kernel) @ v
    return lambda q, k, v: twins.dense(mask)(rotated(q, rope), rotated(k, rope), v)


@pytest.mark.parametrize("rope", [None, 4.0])
@pytest.mark.parametrize("seed", range(16))
def test_every_jacobian_entry_equals_autograd(seed, rope):
    rng, n = np.random.default_rng(seed), 300
    stack = oracle.random_stack(rng, n) if seed else [bb.Window(8, sinks=4)] * 8
    x, weights = tiled_jacobian.draw(len(stack), n, seed)
    expected = twins.torch_jacobian(x, weights, [mixer(layer, n, rope) for layer in stack], 280)
    rows, g = tiled_jacobian.jacobian(stack, x, weights, 280, rope)
    assert rows.tolist() == np.flatnonzero(expected.any(axis=(1, 2))).tolist()
    np.testing.assert_allclose(g, expected[rows], rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "peer", [twins.dense_influence, twins.blocked_influence, twins.jax_influence]
)
def test_the_benchmarks_peers_compute_the_same_influence(peer):
    theirs = peer(*tiled_jacobian.draw(3, 128, seed=0), 16, 4)()
    np.testing.assert_allclose(bb.influence([bb.Window(16, 4)] * 3, 128), theirs, rtol=1e-10)
