"""`assert_model`, on tiny transformers models: right ones, and ones with a planted fault."""

import copy

import pytest
import torch
from transformers import DynamicCache

import blindband as bb
from blindband.tests.read.configs import CASES
from peers import tiny

DENSE = "llama gpt2 gpt_neo phi3 starcoder2 qwen2 gemma2 gemma3_text gemma3n_text gemma4_text olmo3"
EXPERTS = "mixtral qwen3_moe gpt_oss llama4_text"
HYBRID = "jamba bamba mamba rwkv falcon_h1 nemotron_h qwen3_next minimax lfm2"
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:the state fades")


def model(name, depth=4, w=4, **keys):
    return tiny.built(tiny.small(name, num_hidden_layers=depth, sliding_window=w, **keys))


def hooks(model):
    return sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in model.modules())


@pytest.mark.parametrize("name", f"{DENSE} {EXPERTS} {HYBRID}".split())
def test_right_models_raise_no_alarm(name):
    keys = next(keys for keys, _ in CASES if keys["model_type"] == name)
    for seed in range(5):
        attention = "eager" if seed % 2 else None
        bb.assert_model(tiny.built(tiny.small(**keys), seed, head=seed < 3, attention=attention))


def test_a_model_with_no_cache_says_that_decoding_was_not_checked():
    with pytest.warns(UserWarning, match="decoding was not checked"):
        bb.assert_model(model("recurrent_gemma"))


def test_a_cache_one_short_is_found_in_decoding_alone():
    gemma = model("gemma3_text", sliding_window_pattern=2)
    bb.assert_model(gemma)
    short = copy.deepcopy(gemma.config)
    short.sliding_window = 3

    def with_short_cache(module, args, options):
        if options["use_cache"] and options.get("cache") is None:
            options["cache"] = DynamicCache(config=short)

    gemma.register_forward_pre_hook(with_short_cache, with_kwargs=True)
    with pytest.raises(AssertionError) as caught:
        bb.assert_model(gemma)
    for phrase in ("layer 0, window(4): cached decoding", "15 does not move with input 12"):
        assert phrase in str(caught.value)


def test_swapped_local_and_global_layers_are_found_though_they_look_the_same_end_to_end():
    gemma = model("gemma2", layer_types=["full_attention", "sliding_attention"] * 2)
    stack = bb.parse("(window(4), full)*2")
    with pytest.warns(UserWarning, match="check layer by layer"):
        bb.assert_reach(lambda ids: gemma(ids[None]).logits[0], torch.arange(3, 19), stack)
    with pytest.raises(
        AssertionError, match=r"(?s)layer 0 .*layer 1, 2, 3.*15 moves with input 11"
    ):
        bb.assert_model(gemma, stack=stack)


@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_a_window_one_too_narrow_or_too_wide_is_named_with_its_layer(name):
    for w, kind in ((5, "missing past"), (3, "extra past")):
        with pytest.raises(AssertionError, match=rf"(?s)^layer 2 .*{kind}.*behaves as window\(4\)"):
            bb.assert_model(model(name, 3), stack=[bb.Window(4)] * 2 + [bb.Window(w)])


def test_a_sharp_softmax_does_not_excuse_a_narrow_window():
    with pytest.raises(AssertionError, match="(?s)layer 0 .*missing past"):
        bb.assert_model(model("gemma4_text", 2).bfloat16(), stack=bb.parse("window(5), full"))


def test_a_small_leak_from_the_future_is_found_among_experts():
    oss = model("gpt_oss")
    attention = oss.model.layers[3].self_attn
    attention.register_forward_hook(lambda m, a, out: (out[0] + 0.01 * out[0].roll(-1, 1), None))
    with pytest.raises(AssertionError, match="(?s)^layer 3 .*future leak"):
        bb.assert_model(oss)


def test_a_state_that_is_lost_between_steps_is_found():
    mamba = tiny.stirred(tiny.built(tiny.small("mamba", num_hidden_layers=2)))
    mamba.register_forward_pre_hook(lambda m, a, k: (a, k | {"cache": None}), with_kwargs=True)
    with pytest.raises(AssertionError, match="layer 0, ssm: cached decoding"):
        bb.assert_model(mamba)


def test_the_model_comes_back_as_it_was_even_after_a_failure():
    mistral = model("mistral").train()
    mistral.model.layers[1].eval()
    modes, before = [x.training for x in mistral.modules()], hooks(mistral)
    with pytest.raises(AssertionError):
        bb.assert_model(mistral, stack=[bb.Full()] * 4)
    assert [x.training for x in mistral.modules()] == modes and hooks(mistral) == before


@pytest.mark.parametrize(
    ("w", "options", "cause"),
    [
        (4096, {}, "shrink it.*sliding_window=8"),
        (20, {"n": 16}, "n >= 21"),
        (4, {"stack": [bb.Window(4)] * 8}, "4 layers, the stack 8"),
    ],
)
def test_what_cannot_be_tried_is_a_value_error(w, options, cause):
    with pytest.raises(ValueError, match=cause):
        bb.assert_model(model("mistral", w=w), **options)


def test_a_left_padded_mistral_passes_with_its_segments():
    mistral, real = model("mistral", 2), torch.arange(20) >= 5
    stack, segments = bb.parse("window(4)*2"), real.long() - 1

    def logits(mask):
        return lambda ids: mistral(ids[None], attention_mask=mask[None]).logits[0]

    bb.assert_reach(logits(real), torch.arange(3, 23), stack, segments=segments)
    with pytest.raises(AssertionError, match="leak from padding"):
        bb.assert_reach(logits(torch.ones(20)), torch.arange(3, 23), stack, segments=segments)
