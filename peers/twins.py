"""blindband's measured model, written again for PyTorch and JAX, with gradients by autodiff.

Each `*_influence` takes the inputs and weights of `tiled_jacobian.draw` and looks at the last
output. None of them uses blindband's masks or arithmetic.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from blindband.core.intervals import Bools, Floats
from blindband.core.tiled_jacobian import EPS, D

jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]

Array = Any  # a torch.Tensor or a jax.Array
Mixer = Callable[[Array, Array, Array], Array]  # q, k, v -> what the layer adds to x


def run(x: Array, weights: Array, mixers: list[Mixer]) -> Array:
    for (wq, wk, wv), mix in zip(weights, mixers, strict=True):
        u = x * ((x * x).mean(-1)[:, None] + EPS) ** -0.5
        x = x + mix(u @ wq, u @ wk, u @ wv)
    return x


def sink_window(q: Array, k: Array, w: int, sinks: int) -> Array:
    return (k >= 0) & (k <= q) & ((q - k < w) | (k < sinks))


def dense(mask: Bools) -> Mixer:
    """PyTorch's own attention under an (n, n) mask."""
    attend = partial(torch.nn.functional.scaled_dot_product_attention, attn_mask=torch.tensor(mask))
    return lambda q, k, v: attend(q[None, None], k[None, None], v[None, None])[0, 0]


def blocked(xp: Any, softmax: Any, n: int, w: int, sinks: int) -> Mixer:
    """Each block of w queries scores the sinks, the block before it and itself."""
    q_at = np.arange(n).reshape(-1, w, 1)
    near = q_at[:, :1] + np.arange(-w, w)
    to_sinks, to_near = np.arange(sinks) <= q_at - w, sink_window(q_at, near, w, 0)
    bias = xp.asarray(np.where(np.concatenate([to_sinks, to_near], -1), 0.0, -np.inf))

    def gather(x: Array) -> Array:  # (n, D) -> (n / w, sinks + 2w, D)
        blocks = x.reshape(-1, w, D)
        first = xp.broadcast_to(x[:sinks], (len(blocks), sinks, D))
        return xp.concatenate([first, xp.roll(blocks, 1, 0), blocks], 1)

    def mix(q: Array, k: Array, v: Array) -> Array:
        scores = (q / D**0.5).reshape(-1, w, D) @ gather(k).swapaxes(1, 2) + bias
        return (softmax(scores, -1) @ gather(v)).reshape(n, D)

    return mix


def torch_jacobian(x: Floats, weights: Floats, mixers: list[Mixer], i: int = -1) -> Floats:
    """d output[i] / d x, of shape (n, D, D)."""
    leaf = torch.tensor(x, requires_grad=True)
    output = run(leaf, torch.tensor(weights), mixers)[i]
    rows = [torch.autograd.grad(feature, leaf, retain_graph=True)[0] for feature in output]
    return torch.stack(rows, 1).numpy()


def dense_influence(x: Floats, weights: Floats, w: int, sinks: int) -> Callable[[], Array]:
    at = np.arange(len(x))
    mixers = [dense(sink_window(at[:, None], at, w, sinks))] * len(weights)
    return lambda: np.linalg.norm(torch_jacobian(x, weights, mixers), axis=(1, 2))


def blocked_influence(x: Floats, weights: Floats, w: int, sinks: int) -> Callable[[], Array]:
    mixers = [blocked(torch, torch.softmax, len(x), w, sinks)] * len(weights)
    return lambda: np.linalg.norm(torch_jacobian(x, weights, mixers), axis=(1, 2))


def jax_influence(x: Floats, weights: Floats, w: int, sinks: int) -> Callable[[], Array]:
    mixers = [blocked(jnp, jax.nn.softmax, len(x), w, sinks)] * len(weights)

    def influence(x: Array, weights: Array) -> Array:
        _, pull_back = jax.vjp(lambda x: run(x, weights, mixers)[-1], x)
        return jnp.linalg.norm(jax.lax.map(lambda g: pull_back(g)[0], jnp.eye(D)), axis=(0, 2))

    compiled = jax.jit(influence).lower(x, weights).compile()
    return lambda: np.asarray(compiled(x, weights))
