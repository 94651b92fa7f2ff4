"""The audit, on attention that nobody here wrote."""

import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import (
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
    noop_mask,
    or_masks,
)
from torch.nn.functional import scaled_dot_product_attention as sdpa

import blindband as bb
from blindband.tests.audit.campaign import outcome
from blindband.tests.pages import ROOT, examples, name_of, run_example
from peers import figures, masked

pytestmark = pytest.mark.filterwarnings(
    "error", "ignore:flex_attention called without", "ignore::DeprecationWarning:torch"
)
DOCUMENT, WINDOWS = torch.arange(64) // 24, torch.tensor([2, 4, 8, 16])


def arrays(n=64, queries=None, groups=4, batch=1, width=16, dtype=torch.float32):
    torch.manual_seed(0)
    kv = torch.randn(2, batch, n, groups, width).transpose(2, 3).to(dtype)
    return torch.randn(batch, 4, queries or n, width).to(dtype).requires_grad_(), *kv


def causal(b, h, q, kv):
    return kv <= q


def streaming(b, h, q, kv):
    return (kv <= q) & ((q - kv < 8) | (kv < 4))


RULES = {
    "streaming": streaming,
    "noop": noop_mask,
    "and_masks": and_masks(causal, lambda b, h, q, kv: DOCUMENT[q] == DOCUMENT[kv]),
    "or_masks": or_masks(causal, lambda b, h, q, kv: kv < 5),
    "torch calls": lambda b, h, q, kv: torch.abs(q - kv).clamp(max=9) <= 3,
    "by head": lambda b, h, q, kv: (kv <= q) & (q - kv < WINDOWS[h]),
    "by batch row": lambda b, h, q, kv: kv < torch.tensor([9, 30])[b],
}


@pytest.mark.parametrize("example", examples(with_peers=True), ids=name_of)
def test_the_examples_in_the_docs_run_as_shown(example):
    run_example(example)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_sdpa_follows_its_mask_in_any_float_type(dtype):
    mask, given = (
        create_mask(streaming, 1, 1, 64, 64, "cpu"),
        arrays(groups=2, batch=2, dtype=dtype),
    )
    before = [x.clone() for x in given]

    def kernel(q, k, v):
        assert k.dtype == dtype and k.stride() == given[1].stride()
        return sdpa(q, k, v, attn_mask=mask, enable_gqa=True)

    for layer in (bb.Window(8, sinks=4), bb.Mask(mask), bb.Mask(mask[0, 0])):
        bb.assert_kernel(kernel, *given, layer)
    with pytest.raises(AssertionError, match=r"as window\(8, sinks=4\), expected window\(9"):
        bb.assert_kernel(kernel, *given, bb.Window(9, sinks=4))
    assert all(map(torch.equal, given, before))


def test_sdpa_aligns_a_short_query_top_left():
    with pytest.raises(AssertionError, match="top-left"):
        bb.assert_kernel(lambda *x: sdpa(*x, is_causal=True), *arrays(queries=4), bb.Full())


def test_a_window_of_4096_is_read_whole_in_36_calls_in_bfloat16():
    q, k = torch.arange(4608)[:, None], torch.arange(4608)
    mask, calls = (k <= q) & (q - k < 4096), []
    given = [x[:, :1] for x in arrays(4608, width=128, dtype=torch.bfloat16)]
    weights = bb.probe_kernel(lambda *x: calls.append(1) or sdpa(*x, attn_mask=mask), *given)
    assert len(calls) == 36 and ((weights[0, 0] != 0) == mask.numpy()).all()


@pytest.mark.parametrize("name", RULES)
def test_one_rule_serves_flex_attention_and_mask(name):
    mask = create_block_mask(RULES[name], 2, 4, 64, 64, device="cpu")

    def kernel(q, k, v):
        return flex_attention(q, k, v, block_mask=mask)

    bb.assert_kernel(kernel, *arrays(batch=2), bb.Mask(RULES[name], heads=4))
    with pytest.raises(AssertionError):
        bb.assert_kernel(kernel, *arrays(batch=2), bb.Window(8))


def test_a_torch_rule_that_depends_on_the_head_gives_no_false_blind():
    assert bb.reach([bb.Mask(RULES["by head"], heads=4)], 64) == [(48, 63)]
    with pytest.raises(ValueError, match="depends on h"):
        bb.reach([bb.Mask(RULES["by head"])], 64)


def test_compiled_flex_attention_with_a_soft_cap_and_a_bias():
    mask, compiled = (
        create_block_mask(streaming, 1, 1, 256, 256, "cpu"),
        torch.compile(flex_attention, dynamic=False),
    )

    def scores(s, b, h, q, kv):
        return 20 * torch.tanh(s / 20) - (q - kv) / 64

    def kernel(q, k, v):
        return compiled(q, k, v, scores, block_mask=mask)

    def eager(q, k, v):
        return flex_attention(q.float(), k.float(), v.float(), scores, block_mask=mask)

    given = arrays(256, width=64, dtype=torch.bfloat16)
    bb.assert_kernel(kernel, *given, bb.Window(8, sinks=4), reference=eager)
    with pytest.raises(AssertionError, match="extra past"):
        bb.assert_kernel(kernel, *given, bb.Window(8, sinks=3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jax_with_grouped_queries(dtype):
    @jax.jit
    def kernel(*given):
        q, k, v = (x.swapaxes(1, 2) for x in given)
        return jax.nn.dot_product_attention(q, k, v, local_window_size=(4, 0)).swapaxes(1, 2)

    given = [jax.numpy.asarray(x.numpy(force=True), dtype) for x in arrays(groups=2, batch=2)]
    bb.assert_kernel(kernel, *given, bb.Window(5))
    with pytest.raises(AssertionError, match=r"behaves as window\(5\), expected window\(4\)"):
        bb.assert_kernel(kernel, *given, bb.Window(4))


def test_a_jax_kernel_that_donates_its_arguments_leaves_the_callers_alive():
    def attend(*given):
        q, k, v = (x.swapaxes(1, 2) for x in given)
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).swapaxes(1, 2)

    given = [jax.numpy.asarray(x.numpy(force=True)) for x in arrays()]
    bb.assert_kernel(jax.jit(attend, donate_argnums=0), *given, "full")
    assert not any(x.is_deleted() for x in given)


SHARDED = """
import jax, blindband as bb
mesh, heads = jax.sharding.Mesh(jax.devices(), "heads"), jax.P(None, "heads")
def attend(*given):
    q, k, v = (x.swapaxes(1, 2) for x in given)
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).swapaxes(1, 2)
given = jax.random.normal(jax.random.key(0), (3, 1, 2, 16, 8))
split = jax.NamedSharding(mesh, heads)
mapped = jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=heads, out_specs=heads))
for kernel in (mapped, jax.jit(attend, in_shardings=split)):
    bb.assert_kernel(kernel, *given, "full")
def keeps_the_split(q, k, v):
    assert q.sharding == split
    return mapped(q, k, v)
bb.assert_kernel(keeps_the_split, *(jax.device_put(x, split) for x in given), "full")
"""


def test_jax_may_shard_the_arrays_over_two_devices():
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", SHARDED], cwd=ROOT, env=os.environ | two, check=True)


@pytest.fixture(scope="module")
def activations():
    """q, k and v in each layer of distilgpt2."""
    model, tokenizer = masked.load(figures.GPT2)
    ids = tokenizer((ROOT / "peers" / "prose.txt").read_text(), return_tensors="pt").input_ids
    kept = []
    hooks = [
        block.attn.c_attn.register_forward_hook(lambda m, a, out: kept.append(out.detach()))
        for block in model.transformer.h
    ]
    model(ids[:, :96])
    for hook in hooks:
        hook.remove()
    return [x.view(1, 96, 3, 12, 64).permute(2, 0, 3, 1, 4) for x in kept]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_on_real_activations_right_kernels_are_silent_and_a_clamp_fails(activations, dtype):
    def fused(q, k, v):
        return sdpa(q, k, v, is_causal=True)

    def eager(q, k, v, limit=torch.inf):
        s = (q @ k.mT / 8).clamp(-limit, limit)
        return s.masked_fill(torch.ones(96, 96).triu(1) > 0, -torch.inf).softmax(-1) @ v

    for given in activations:
        bb.assert_kernel(fused, *given.to(dtype), "full")
    sharpest = activations[2].to(dtype)
    bb.assert_kernel(eager, *sharpest, "full", reference=fused)
    bb.assert_kernel(fused, *sharpest, "full", reference=eager)
    with pytest.raises(AssertionError, match="on your own arrays"):
        bb.assert_kernel(lambda *x: eager(*x, limit=20), *sharpest, "full", reference=fused)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 128])
def test_plain_attention_that_rounds_at_every_step_gets_no_warning(dtype, width):
    def eager(q, k, v):
        s = (q @ k.mT * width**-0.5).masked_fill(torch.ones(200, 200).triu(1) > 0, -torch.inf)
        return s.softmax(-1) @ v

    bb.assert_kernel(eager, *arrays(200, width=width, dtype=dtype), "full")


@pytest.mark.parametrize(("n", "fails"), [(16, False), (300, True)])
def test_a_kernel_that_rounds_its_weights_to_fp8_fails_only_if_it_is_10_percent_off(n, fails):
    def kernel(q, k, v):
        s = (q @ k.mT / 4).masked_fill(torch.ones(n, n).triu(1) > 0, -torch.inf)
        return s.softmax(-1).to(v.dtype).float() @ v.float()

    q, k, v = arrays(n)
    v = v.to(torch.float8_e4m3fn)
    right = sdpa(q, k, v.float(), is_causal=True)
    assert ((kernel(q, k, v) - right).abs().amax(3) > 0.1 * right.abs().amax(3)).any() == fails
    assert (outcome(bb.assert_kernel, kernel, q, k, v, "full") == "failed") == fails


@pytest.mark.parametrize("seed", range(4))
def test_sdpa_in_bfloat16_with_one_feature_does_not_fail_where_its_values_cancel(seed):
    torch.manual_seed(seed)
    given = torch.randn(3, 1, 4, 64, 1).bfloat16()
    assert outcome(bb.assert_kernel, partial(sdpa, is_causal=True), *given, "full") != "failed"


def test_a_function_gets_the_kind_of_array_that_x_is_and_its_error_is_not_swallowed():
    x, full = torch.randn(12, 8), [bb.Full()]
    for given in (x, x.double(), x.bfloat16()):
        bb.assert_reach(lambda x, kind=given.dtype: x.to(kind).cumsum(dim=0), given, full)
    bb.assert_reach(lambda x: x.at[0].mul(2).cumsum(0), jax.numpy.asarray(x.numpy()), full)
    bb.assert_reach(lambda x: torch.from_numpy(x).cumsum(0), x.numpy(), full)
    with pytest.raises(TypeError):
        bb.assert_reach(lambda x: torch.from_numpy(x).cumsum(0), x, full)
    with pytest.raises(IndexError):
        bb.assert_reach(lambda x: x.cumsum(dim=5), x, full)
    assert np.array_equal(
        bb.probe(lambda x: x.roll(1, 0), torch.arange(4)), np.eye(4)[[3, 0, 1, 2]]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_torch_kernel_that_writes_to_a_view_leaves_it_as_it_was(dtype):
    q, k, v = arrays(dtype=dtype)
    before = k.clone()

    def kernel(q, k, v):
        return sdpa(2 * q[:, :, :48], k.mul_(0.5), v, is_causal=True), "lse"

    bb.assert_kernel(kernel, q[:, :, :48], k[:, :, :48], v[:, :, :48], "full")
    assert torch.equal(k, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_kernels_with_k_from_the_wrong_page_are_caught(dtype):
    order = torch.arange(64).where(torch.arange(64) // 16 != 2, torch.arange(64) - 16)
    with pytest.raises(AssertionError, match="made from another key's k"):
        bb.assert_kernel(
            lambda q, k, v: sdpa(q, k[:, :, order], v), *arrays(queries=1, dtype=dtype), "full"
        )


@pytest.mark.parametrize("kind", [torch.tensor, jax.numpy.array, lambda x: list(torch.tensor(x))])
def test_inputs_may_be_a_tensor(kind):
    moved = bb.probe(lambda x: x.cumsum(0), torch.randn(8), inputs=kind([2, -1]))
    assert np.flatnonzero(moved[-1]).tolist() == [2, 7]
    bb.assert_kernel(lambda *x: sdpa(*x, is_causal=True), *arrays(), "full", inputs=kind([2, -1]))


def test_sdpa_in_bfloat16_that_skips_a_page_of_128k_keys_fails_on_a_sample():
    given = [x[:, :1] for x in arrays(2**17, queries=1, groups=1, width=64, dtype=torch.bfloat16)]
    kept = torch.arange(2**17)[None] // 16 != 5000
    with pytest.raises(AssertionError, match=r"16 pairs.*131071\) does not read key 80000"):
        bb.assert_kernel(lambda *x: sdpa(*x, attn_mask=kept), *given, "full", inputs=[0])


@pytest.mark.parametrize("kind", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
def test_a_torch_recurrence_is_a_step_as_it_stands(kind):
    torch.manual_seed(0)
    bb.assert_stream(kind(8, 8), torch.randn(12, 8), "ssm")
    with pytest.warns(UserWarning, match="computes in bfloat16"):
        bb.assert_stream(kind(8, 8).bfloat16(), torch.randn(12, 8).bfloat16())
    with pytest.raises(AssertionError, match="is off by"):
        bb.assert_stream(kind(8, 8, bidirectional=True), torch.randn(12, 8))


def test_a_jax_step_gets_jax_token_ids():
    def step(ids, total):
        sums = ids.at[0].add(0 if total is None else total).cumsum()
        return sums, sums[-1]

    bb.assert_stream(step, jax.numpy.arange(6), "ssm")
    with pytest.raises(AssertionError, match="lost"):
        bb.assert_stream(lambda ids, total: step(ids, None), jax.numpy.arange(6), "ssm")


def decode_step(sink=None, dropped=None):
    def kernel(q, k, v):
        s = q.float() @ k.float().mT / 8
        if dropped:
            s[..., dropped] = -torch.inf
        total = s.logsumexp(-1, keepdim=True)
        if sink is not None:
            total = total.logaddexp(torch.tensor(sink))
        return ((s - total).exp() @ v.float()).to(q.dtype)

    return kernel


@pytest.mark.parametrize("n", [300, 2048])
@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_8_bit_keys_hide_no_dropped_sink_logit_or_key(kind, n):
    torch.manual_seed(0)
    given = torch.randn(1, 2, 1, 64).half(), *torch.randn(2, 1, 2, n, 64).to(kind)
    for sink in (3.0, 0.0):
        right = decode_step(sink)
        assert (
            outcome(bb.assert_kernel, right, *given, "full", reference=decode_step(sink))
            == "passed"
        )
        with pytest.raises(AssertionError, match="differs from the reference"):
            bb.assert_kernel(decode_step(), *given, "full", reference=right)
    with pytest.raises(AssertionError, match="does not read key 16"):
        bb.assert_kernel(decode_step(dropped=16), *given, "full")
