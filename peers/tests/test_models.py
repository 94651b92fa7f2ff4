"""`assert_model`, on tiny transformers models: right ones, and ones with a planted fault."""

import copy
import logging
import re
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModel, DynamicCache

import blindband as bb
from blindband.tests.read.configs import CASES
from peers import sweep, tiny
from peers.tests.test_rounding import scaling_generate

DENSE = "llama gpt2 phi3 starcoder2 qwen2 gemma2 gemma3_text gemma3n_text gemma4_text olmo3"
EXPERTS = "mixtral qwen3_moe gpt_oss llama4_text"
HYBRID = "jamba mamba falcon_h1 nemotron_h qwen3_next minimax lfm2"
RESTARTING = ["mamba", "falcon_mamba", "jamba", "zamba"]  # in transformers 5.27.1
F, S = "full_attention", "sliding_attention"
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:the state fades")


def model(name, depth=4, w=4, **keys):
    return tiny.built(tiny.small(name, num_hidden_layers=depth, sliding_window=w, **keys))


def hooks(model):
    return sum(len(x._forward_hooks) + len(x._forward_pre_hooks) for x in model.modules())


@pytest.mark.parametrize("name", f"{DENSE} {EXPERTS} {HYBRID}".split())
def test_right_models_raise_no_alarm(name):
    keys = next(keys for keys, _ in CASES if keys["model_type"] == name)
    for seed, (head, attention) in enumerate([(True, None), (False, "eager")]):
        built = tiny.built(tiny.small(**keys), seed, head, attention)
        notes = {"minimax": "no static cache"}
        note = notes.get(name) if head else "has no head"
        with pytest.warns(UserWarning, match=note) if note else nullcontext():
            bb.assert_model(built, n=24, chunked=name not in RESTARTING)


def test_a_model_with_no_cache_says_that_decoding_was_not_checked():
    with pytest.warns(UserWarning) as caught:
        bb.assert_model(model("recurrent_gemma"), n=24)
    assert "decoding was not checked" in str(caught[0].message)


def test_a_cache_one_short_is_found_in_decoding_alone():
    gemma = model("gemma3_text", sliding_window_pattern=2)
    bb.assert_model(gemma, n=24)
    short = copy.deepcopy(gemma.config)
    short.sliding_window = 3

    def with_short_cache(module, args, options):
        if options["use_cache"] and options.get("cache") is None:
            options["cache"] = DynamicCache(config=short)

    gemma.register_forward_pre_hook(with_short_cache, with_kwargs=True)
    with pytest.raises(AssertionError) as caught:
        bb.assert_model(gemma)
    for phrase in ("layer 0, window(4): cached decoding", "output 3 does not move with input 0"):
        assert phrase in str(caught.value)


def test_swapped_local_and_global_layers_are_found_though_they_look_the_same_end_to_end():
    gemma = model("gemma2", layer_types=["full_attention", "sliding_attention"] * 2)
    stack = bb.parse("(window(4), full)*2")
    with pytest.warns(UserWarning, match="check layer by layer"):
        bb.assert_reach(lambda ids: gemma(ids[None]).logits[0], torch.arange(3, 19), stack)
    with pytest.raises(
        AssertionError, match=r"(?s)layer 0 .*layer 1, 2, 3.*47 moves with input 43"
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
    with pytest.raises(AssertionError, match="(?s)layer 0, ssm: cached decoding.*lost"):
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
        (8193, {}, r"wider than the 8,192 keys.*sliding_window=8192\)"),
        (20, {"n": 16}, "Use 21 or more"),
        (4, {"stack": [bb.Window(4)] * 8}, "2 layers, the stack 8"),
    ],
)
def test_what_cannot_be_tried_is_a_value_error(w, options, cause):
    with pytest.raises(ValueError, match=cause):
        bb.assert_model(model("mistral", depth=2, w=w), **options)


def test_a_left_padded_mistral_passes_with_its_segments():
    mistral, real = model("mistral", 2), torch.arange(20) >= 5
    stack, segments = bb.parse("window(4)*2"), real.long() - 1

    def logits(mask):
        return lambda ids: mistral(ids[None], attention_mask=mask[None]).logits[0]

    bb.assert_reach(logits(real), torch.arange(3, 23), stack, segments=segments)
    with pytest.raises(AssertionError, match="leak from padding"):
        bb.assert_reach(logits(torch.ones(20)), torch.arange(3, 23), stack, segments=segments)


@pytest.mark.parametrize("name", RESTARTING)
def test_a_state_that_restarts_under_several_tokens_is_found(name):
    keys = {"attn_layer_period": 2, "attn_layer_offset": 1} if name == "jamba" else {}
    keys |= {"layers_block_type": ["mamba", "hybrid", "hybrid"]} if name == "zamba" else {}
    built = tiny.stirred(tiny.built(tiny.small(name, num_hidden_layers=3, **keys)))
    with pytest.raises(AssertionError, match="(?s)several tokens.*lost.*chunked=False"):
        bb.assert_model(built, n=16)
    bb.assert_model(built, n=16, chunked=False)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_stray_window_makes_the_cache_evict(name):
    with (
        pytest.warns(UserWarning, match="cache does evict"),
        pytest.raises(AssertionError, match="(?s)cached decoding.*lost"),
    ):
        bb.assert_model(model(name, 2))


def test_a_mask_on_reused_keys_is_checked_or_said_not_to_be():
    gemma = model("gemma4_text", layer_types=[S, F, S, F], num_kv_shared_layers=2)
    bb.assert_model(gemma, n=12)
    with pytest.warns(UserWarning, match=r"mask that was not checked, in layers \[2, 3\]"):
        bb.assert_model(gemma, n=12, stack="window(4), full, conv(1)*2")

    def narrow(module, args, options):
        mask = options["attention_mask"]
        too_old = torch.ones_like(mask).tril(mask.shape[-1] - mask.shape[-2] - 3).bool()
        return args, options | {"attention_mask": mask.masked_fill(too_old, -torch.inf)}

    gemma.model.layers[2].self_attn.register_forward_pre_hook(narrow, with_kwargs=True)
    with pytest.raises(AssertionError, match=r"(?s)^layer 2 .*reuses.*behaves as window\(3\)"):
        bb.assert_model(gemma, n=12)


def test_a_leak_after_the_last_layer_is_found():
    llama = model("llama", 2, None)
    llama.model.norm.register_forward_hook(lambda m, a, out: out + 0.01 * out.roll(-1, 1))
    with pytest.raises(AssertionError, match="(?s)final output.*future leak"):
        bb.assert_model(llama)


def test_a_window_does_not_pass_as_full_or_in_silence_as_a_state():
    with pytest.raises(AssertionError, match=r"behaves as window\(32\), expected full"):
        bb.assert_model(model("mistral", 2, 32), stack="full*2")
    with pytest.warns(UserWarning, match="or is cut off"):
        bb.assert_model(model("mistral", 2, 12), stack="ssm*2", n=48)


@pytest.mark.parametrize("name", ["mistral", "mixtral"])
def test_precision_is_that_of_the_coarsest_module(name):
    with torch.autocast("cpu", torch.bfloat16), pytest.warns(UserWarning, match="under 5% off"):
        bb.assert_model(model(name, 2), n=24)
    mixed = model(name, 2).bfloat16()
    mixed.model.embed_tokens.float().register_forward_hook(lambda m, a, out: out.bfloat16())
    with pytest.warns(UserWarning, match="computes in bfloat16"):
        bb.assert_model(mixed, n=24)
    with pytest.raises(AssertionError, match=r"(?s)extra past.*behaves as window\(4\)"):
        bb.assert_model(mixed, stack="window(3)*2")


def test_atol_allows_for_matmuls_that_round_by_their_shape():
    def rounded(module, args, out):
        return out.half().float() if out.shape[1] > 1 else out

    mistral = tiny.stirred(model("mistral", 2))
    mistral.model.norm.register_forward_hook(rounded)
    with pytest.raises(AssertionError, match="cached decoding differs"):
        bb.assert_model(mistral)
    bb.assert_model(mistral, atol=1e-2, n=24)
    with pytest.raises(AssertionError, match="extra past"):
        bb.assert_model(mistral, stack="window(3)*2", atol=1e-2)


NEO = {"num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 4}
DECODER = {"num_hidden_layers": 2, "is_decoder": True}


@pytest.mark.parametrize(
    ("name", "keys", "cache"),
    [
        ("gpt_neo", NEO, "static"),
        ("roberta", DECODER, None),
        ("xlm-roberta-xl", DECODER, None),
        ("roberta-prelayernorm", DECODER, None),
    ],
)
def test_a_fault_that_only_generate_shows_is_found_and_is_real(name, keys, cache):
    built = tiny.stirred(tiny.built(tiny.small(name, **keys)))
    assert sweep.generate_error(built, cache) > 0.01
    with pytest.raises(AssertionError, match=f"^generate, with the {cache or 'default'} cache"):
        bb.assert_model(built, n=12)


@pytest.mark.parametrize(
    ("fails", "unchecked"),
    [
        (lambda options: options["cache_implementation"], "not checked with the static cache"),
        (lambda options: len(options["input_ids"]) > 1, "a padded batch was not checked"),
    ],
)
def test_a_generate_that_raises_is_said_not_to_have_been_checked(fails, unchecked):
    llama = model("llama", 1, None)
    generate = llama.generate
    llama.generate = lambda **options: 1 / 0 if fails(options) else generate(**options)
    with pytest.warns(UserWarning, match=f"generate raised ZeroDivisionError.*{unchecked}"):
        bb.assert_model(llama, n=8)


@pytest.mark.parametrize(
    "setting",
    [
        {"eos_token_id": list(range(64))},
        {"max_time": 1e-9},
        {"penalty_alpha": 0.6, "top_k": 4},
        {"exponential_decay_length_penalty": (2, 1.5)},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_early_exit": 1},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_no_setting_of_the_model_keeps_generate_from_a_late_fault(setting):
    neo = tiny.stirred(tiny.built(tiny.small("gpt_neo", **NEO)))
    llama = tiny.stirred(model("llama", 1, None))
    generate = llama.generate

    def wrong_at_the_last_step(**options):
        out = generate(**options)
        if len(out.logits) == 10:
            out.logits[-1].mul_(2)
        return out

    llama.generate = wrong_at_the_last_step
    for built in (neo, llama):
        built.generation_config.update(**setting)
        with pytest.raises(AssertionError, match="^generate"):
            bb.assert_model(built, n=12)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("recurrent_gemma", {"num_hidden_layers": 3, "attention_window_size": 4}),
        ("mbart", {"decoder_layers": 2, "encoder_layers": 2}),
    ],
)
def test_a_row_that_padding_changes_gets_a_warning_that_is_real(name, keys):
    built = tiny.stirred(tiny.built(tiny.small(name, **keys)))
    assert sweep.padding_error(built) > 0.01
    with pytest.warns(UserWarning) as caught:
        bb.assert_model(built, n=16)
    assert any("a left-padded row in a batch" in str(x.message) for x in caught)


def test_rwkv_mixes_the_rows_of_a_batch_and_is_right_without_its_head():
    rwkv = tiny.stirred(tiny.built(tiny.small("rwkv", num_hidden_layers=2)))
    assert sweep.padding_error(rwkv, padded=False) > 0.01
    with pytest.raises(AssertionError, match="the row beside a left-padded one"):
        bb.assert_model(rwkv, n=16)
    with pytest.warns(UserWarning, match="has no head"):
        bb.assert_model(rwkv.rwkv, n=24)


def test_a_config_that_is_refused_names_the_argument_that_takes_a_stack():
    with pytest.raises(ValueError, match="num_global_tokens.*with stack=$"):
        bb.assert_model(model("mistral", 1, num_global_tokens=4))


def test_the_generation_config_is_kept_and_causes_no_log_and_an_untried_cache_is_named(monkeypatch):
    llama, logged = model("llama", 1, None), []
    llama.generation_config.update(max_length=4096, cache_implementation="quantized")
    before = llama.generation_config.to_dict()
    monkeypatch.setattr(logging.Logger, "handle", lambda self, record: logged.append(record))
    with pytest.warns(UserWarning, match="own cache_implementation, 'quantized', was not tried"):
        bb.assert_model(llama, n=8)
    assert llama.generation_config.to_dict() == before and not logged


@pytest.mark.parametrize("barred", [torch.finfo().min, -torch.inf, -1e4])
def test_tokens_that_the_head_bars_hide_no_fault(barred):
    def barring(built):
        some = torch.arange(64) % 9 == 0
        built.lm_head.register_forward_hook(lambda m, a, out: out.masked_fill(some, barred))
        return tiny.stirred(built)

    bb.assert_model(barring(model("llama", 1, None)), n=12)
    with pytest.raises(AssertionError, match="^generate, with the default cache"):
        bb.assert_model(barring(tiny.built(tiny.small("roberta", **DECODER))), n=12)
    leaky = barring(model("llama", 1, None))
    leaky.model.norm.register_forward_hook(lambda m, a, out: out + 0.01 * out.roll(-1, 1))
    with pytest.raises(AssertionError, match="(?s)final output.*future leak"):
        bb.assert_model(leaky, n=12)


@pytest.mark.parametrize(("times", "may_be_rounding"), [(1.08, True), (2, False)])
def test_in_bfloat16_a_padded_row_near_the_limit_may_be_rounding(times, may_be_rounding):
    llama = model("llama", 1, None).bfloat16()
    llama.lm_head.register_forward_hook(lambda m, a, out: out * times ** (len(out) - 1))
    if may_be_rounding:
        with pytest.warns(UserWarning) as caught:
            bb.assert_model(llama, n=8)
        assert re.search("(?s)taken for rounding.*left-padded", str(caught[0].message))
    else:
        with pytest.raises(AssertionError, match="left-padded"):
            bb.assert_model(llama, n=8)


@pytest.mark.parametrize(("times", "fails"), [(1.07, False), (1.13, True)])
def test_in_bfloat16_generate_only_warns_of_a_difference_under_10_percent(times, fails):
    llama = scaling_generate(model("llama", 1, None).bfloat16(), times)
    if fails:
        with pytest.raises(AssertionError, match="^generate"):
            bb.assert_model(llama, n=8)
    else:
        with pytest.warns(UserWarning) as caught:
            bb.assert_model(llama, n=8)
        assert "taken for rounding" in str(caught[0].message)


@pytest.mark.parametrize(
    ("is_wrong", "chunked", "what"),
    [
        (lambda calls: calls[-1] > 32 and 1 in calls, True, "several tokens"),
        (lambda calls: calls[0] in range(4, 12) and calls.count(1) > 20, True, "cached decoding"),
        (lambda calls: calls[0] in range(4, 12) and calls.count(1) > 20, False, "cached decoding"),
    ],
)
def test_a_model_is_fed_as_a_conversation_feeds_it(is_wrong, chunked, what):
    llama, calls = model("llama", 1, None), []

    def spoil(module, args, options, out):
        start = int(options["position_ids"][0, 0])
        calls[:] = [*calls, out.shape[1]] if start else [out.shape[1]]
        return 2 * out if is_wrong(calls) else out

    llama.model.layers[0].register_forward_hook(spoil, with_kwargs=True)
    with pytest.raises(AssertionError, match=f"^layer 0, full: .*{what}"):
        bb.assert_model(llama, chunked=chunked)


@pytest.mark.parametrize(("stack", "n"), [("window(4096)", None), ("window(20)", 16)])
def test_a_run_that_is_too_short_for_the_window_is_judged_before_it_is_refused(stack, n):
    with pytest.raises(AssertionError, match=r"behaves as window\(4\)"):
        bb.assert_model(model("mistral", 1), n, stack)


def test_the_live_class_counts_and_not_the_one_that_was_saved(tmp_path):
    keys = tiny.small("qwen3_vl")
    keys["text_config"] |= {"num_hidden_layers": 2, **tiny.MROPE}
    keys["vision_config"] |= {"depth": 1, "out_hidden_size": 32, "deepstack_visual_indexes": []}
    tiny.built(keys, head=False).save_pretrained(tmp_path)
    reloaded = AutoModel.from_pretrained(tmp_path)
    assert reloaded.config.architectures == ["Qwen3VLModel"]
    with pytest.warns(UserWarning, match="assumed"):  # the reader does not know this family
        with pytest.warns(UserWarning, match="has no head"):
            bb.assert_model(reloaded, n=12)
        with pytest.raises(AssertionError, match="behaves as full"):
            bb.assert_model(reloaded, n=12, stack="window(4)*2")


def test_a_model_may_return_its_routers_loss_before_its_logits():
    with pytest.warns(UserWarning, match="not checked"):  # that loss raises on a padded mask
        bb.assert_model(model("mixtral", 1, output_router_logits=True), n=8)


@pytest.mark.parametrize("training", [True, False])
def test_rwkv_keeps_its_weights_and_neither_train_nor_eval_is_called(training):
    rwkv = tiny.stirred(tiny.built(tiny.small("rwkv", num_hidden_layers=2, rescale_every=1)))
    rwkv.train(training).train = None
    weights, attributes = copy.deepcopy(rwkv.state_dict()), dict(vars(rwkv))
    with pytest.raises(AssertionError, match="the row beside"):
        bb.assert_model(rwkv, n=8)
    assert all(torch.equal(x, weights[name]) for name, x in rwkv.state_dict().items())
    assert vars(rwkv) == attributes and not rwkv.rwkv.layers_are_rescaled


@pytest.mark.parametrize(("name", "most"), [("gpt2", 20), ("opt", 20), ("xlm-roberta-xl", 18)])
def test_an_n_past_the_table_of_positions_is_refused_before_any_pass(name, most):
    keys = tiny.small(name, num_hidden_layers=1, max_position_embeddings=20, is_decoder=True)
    built = tiny.built(keys)
    built(torch.full((1, most), 3))
    built.register_forward_pre_hook(lambda *given: pytest.exit("the model was run"))
    with pytest.raises(ValueError, match=f"only {most} positions"):
        bb.assert_model(built, n=most + 1)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize(
    ("name", "rope", "keys"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, {"max_position_embeddings": 16}),
        ("phi3", LONGROPE, {"original_max_position_embeddings": 16}),
    ],
)
def test_a_rope_that_depends_on_the_length_is_named_with_an_n_that_passes(name, rope, keys):
    built = tiny.stirred(model(name, 2, None, rope_parameters=rope | {"rope_theta": 1e4}, **keys))
    with pytest.raises(AssertionError, match=f"RoPE is {rope['rope_type']}.*n=15 or less"):
        bb.assert_model(built)
    bb.assert_model(built, n=15)


def test_a_wrapper_an_encoder_and_too_many_positions_get_one_clear_line():
    compiled = torch.compile(model("mistral", 1))
    with pytest.raises(
        ValueError, match=r"not a tuned prompt: pass model.get_submodule\('_orig_mod'\)$"
    ):
        bb.assert_model(compiled)
    bb.assert_model(compiled.get_submodule("_orig_mod"), n=24)
    bart = tiny.built(tiny.small("bart", decoder_layers=1, encoder_layers=1), head=False)
    with pytest.raises(ValueError, match="has an encoder"):
        bb.assert_model(bart, stack="full")
    gpt2 = tiny.built(tiny.small("gpt2", n_layer=1, n_positions=20))
    bb.assert_model(gpt2)
    with pytest.raises(ValueError, match="only 20 positions"):
        bb.assert_model(gpt2, n=21)


def test_the_advice_to_shrink_a_nested_window_works(tmp_path, monkeypatch):
    monkeypatch.setattr("blindband.audit.model.positions.WIDEST", 8)
    keys = tiny.small("gemma3")
    for part in ("text_config", "vision_config"):
        keys[part]["num_hidden_layers"] = 1
    gemma = tiny.built(keys)
    with pytest.raises(ValueError, match=r"\(name, text_config={'sliding_window': 8}\)"):
        bb.assert_model(gemma)
    gemma.save_pretrained(tmp_path)
    bb.assert_model(type(gemma).from_pretrained(tmp_path, text_config={"sliding_window": 8}), n=24)
