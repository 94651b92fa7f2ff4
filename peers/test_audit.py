"""The audit, on attention that nobody here wrote."""

import jax
import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import MistralConfig, MistralModel

import blindband as bb
from blindband.tests.pages import blocks

X = np.random.default_rng(0).standard_normal((32, 16)).astype(np.float32)
WRAPPERS = {}
exec(next(block for block in blocks("python") if "def from_torch" in block), WRAPPERS)
from_torch, from_jax = WRAPPERS["from_torch"], WRAPPERS["from_jax"]


def streaming(b, h, q, kv):
    return (kv <= q) & ((q - kv < 8) | (kv < 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sdpa_follows_its_mask(dtype):
    mask = streaming(0, 0, torch.arange(32)[:, None], torch.arange(32))
    masked = from_torch(lambda x: sdpa(*[x.to(dtype) / 2] * 3, attn_mask=mask))
    bb.assert_reach(masked, X, [bb.Window(8, sinks=4)])
    causal = from_torch(lambda x: sdpa(*[x.to(dtype) / 2] * 3, is_causal=True))
    bb.assert_reach(causal, X, [bb.Full()])
    with pytest.raises(AssertionError, match="behaves as full"):
        bb.assert_reach(causal, X, [bb.Window(8, sinks=4)])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("rule", [streaming, lambda b, h, q, kv: abs(q - kv) <= 2 + h])
def test_one_rule_serves_flex_attention_and_mask(rule):
    mask = create_block_mask(rule, 1, 2, 32, 32, device="cpu")

    def layer(x):
        heads = torch.stack([x, x.roll(1, -1)], 1)
        return flex_attention(heads, heads.flip(-1), heads, block_mask=mask).sum(1)

    bb.assert_reach(from_torch(layer), X, [bb.Mask(rule, heads=2)])
    with pytest.raises(AssertionError):
        bb.assert_reach(from_torch(layer), X, [bb.Window(8)])


def test_a_small_mistral_fed_token_ids_has_the_reach_of_its_config():
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = MistralConfig(num_attention_heads=2, num_key_value_heads=2, sliding_window=4, **sizes)
    torch.manual_seed(0)
    model, ids = MistralModel(config).eval(), np.arange(3, 27)
    f = from_torch(lambda ids: model(ids).last_hidden_state)
    bb.assert_reach(f, ids, bb.from_config(config.to_dict()))
    with pytest.raises(AssertionError, match=r"behaves as window\(4\), expected window\(5\)"):
        bb.assert_reach(f, ids, [bb.Window(5)] * 2)


def test_jax_counts_its_window_without_the_token_itself():
    def layer(x):
        x = x[:, :, None]  # one head
        return jax.nn.dot_product_attention(x, x[..., ::-1], x, local_window_size=(4, 0))

    bb.assert_reach(from_jax(layer), X, [bb.Window(5)])
    with pytest.raises(AssertionError, match=r"behaves as window\(5\), expected window\(4\)"):
        bb.assert_reach(from_jax(layer), X, [bb.Window(4)])
