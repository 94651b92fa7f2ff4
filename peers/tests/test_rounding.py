"""What `assert_model` takes for rounding, and what it does not."""

import re
import warnings
from contextlib import nullcontext

import pytest
import torch

import blindband as bb
from blindband.tests.pages import ROOT
from peers import tiny
from peers.tests.test_as_users_run import ignoring_its_mask, losing_its_cache, model

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:the model computes in")


def spoilt_at(built, position, share, times):
    """Layer 0's output for that decoded token is off by this share, in the first few runs."""
    runs = []

    def spoil(module, args, options, out):
        if options["position_ids"].tolist() != [[position]] or len(runs) >= times:
            return out
        runs.append(out)
        return (1 + share) * out

    built.model.layers[0].register_forward_hook(spoil, with_kwargs=True)
    return built


@pytest.mark.parametrize(
    ("dtype", "under_the_limit", "between", "past_the_ceiling"),
    [("bfloat16", 0.03, 0.08, 0.12), ("float16", 0.01, 0.08, 0.12), ("float32", 5e-5, 9e-4, 12e-4)],
)
@pytest.mark.parametrize(("n", "position"), [(12, 7), (52, 50)], ids=["short run", "long run"])
def test_the_manuals_table_gives_the_verdict(
    dtype, under_the_limit, between, past_the_ceiling, n, position
):
    def audit(share, times):
        llama = model("llama").to(getattr(torch, dtype))
        bb.assert_model(spoilt_at(llama, position, share, times), n)

    audit(under_the_limit, times=1)
    with pytest.warns(UserWarning) as caught:
        audit(between, times=1)
    assert any("taken for rounding" in str(x.message) for x in caught)
    for share, times in ((between, 999), (past_the_ceiling, 1)):
        with pytest.raises(AssertionError, match=f"output {position} is off"):
            audit(share, times)


@pytest.mark.parametrize(
    ("dtype", "lost"), [("bfloat16", 1), ("bfloat16", 0.25), ("float32", 2e-3), ("float32", 5e-4)]
)
def test_a_spoilt_value_fails_though_which_outputs_it_spoils_depends_on_the_tokens(dtype, lost):
    keys = tiny.small("llama", num_hidden_layers=1, initializer_range=0.3)
    llama = tiny.built(keys).to(getattr(torch, dtype))

    def spoil(module, args, options, out):
        cache, is_single = out.get("cache"), options["input_ids"].shape[1] == 1
        if is_single and cache is not None and cache.get_seq_length() == 101:
            cache.layers[0].values[:, :, 100] *= 1 - lost

    llama.register_forward_hook(spoil, with_kwargs=True)
    with pytest.raises(AssertionError, match="cached decoding differs"):
        bb.assert_model(llama)


def test_gemma_3n_has_routers_but_no_experts():
    gemma = model("gemma3n_text", 2, num_kv_shared_layers=0, sliding_window=4).bfloat16()
    assert any("router" in name for name, _ in gemma.named_modules())
    with pytest.raises(AssertionError, match="output 7 is off"):
        bb.assert_model(spoilt_at(gemma, 7, 0.5, times=1), n=12)


@pytest.mark.parametrize("name", ["router", "router_gate", "token_router"])
def test_a_gate_with_router_anywhere_in_its_name_shows_that_there_are_experts(name):
    llama = model("llama").bfloat16()
    llama.model.layers[0].mlp.add_module(name, torch.nn.Identity())
    with pytest.warns(UserWarning, match="another expert"):
        bb.assert_model(spoilt_at(llama, 7, 0.5, times=1), n=12)


def out_of_memory(built, when):
    def refuse(module, args, options):
        if when(options):
            raise torch.OutOfMemoryError

    built.register_forward_pre_hook(refuse, with_kwargs=True)
    return built


@pytest.mark.parametrize("what_raises", ["a call on a cache", "one pass"])
def test_a_rerun_of_the_cache_that_does_not_finish_excuses_nothing(what_raises):
    llama, passes = spoilt_at(model("llama"), 7, 5e-4, times=999), []

    def in_a_rerun(options):  # which begins with the first whole pass since any call on a cache
        is_whole = not options["use_cache"]
        if not is_whole or passes:
            passes.append(is_whole)
        return any(passes) and is_whole == (what_raises == "one pass")

    with pytest.raises(AssertionError, match="output 7 is off"):
        bb.assert_model(out_of_memory(llama, in_a_rerun), n=12)


def scaling_generate(built, times):
    """The logits of the last step of every generate are that many times too large."""
    generate = built.generate

    def scaled(**options):
        out = generate(**options)
        if out.logits:
            out.logits[-1].mul_(times)
        return out

    built.generate = scaled
    return built


def test_a_rerun_of_generate_that_does_not_finish_excuses_nothing():
    llama, forced = scaling_generate(model("llama"), 1.0005), []
    generate = llama.generate

    def only_once(**options):
        if "logits_processor" in options:
            forced.append(options)
            assert len(forced) == 1, "out of memory"
        return generate(**options)

    llama.generate = only_once
    with pytest.raises(AssertionError, match="(?s)^generate.*other logits.*output 6 is off"):
        bb.assert_model(llama, n=8)


def deep(name="llama", seed=0):
    """Its large weights magnify rounding from layer to layer, as great depth does."""
    keys = tiny.small(name, num_hidden_layers=10, initializer_range=0.5)
    return tiny.built(keys, seed, attention="sdpa").bfloat16()


def rounding_by_shape(built):
    """Under generate, the first layer rounds single tokens another way, as a GPU's matmuls do."""

    def round_up(module, args, out):
        return out * (1 + 2**-7 * (out > 0.5)).to(out.dtype) if out.shape[1] == 1 else out

    built.model.layers[0].register_forward_hook(round_up)
    return built


@pytest.mark.parametrize("seed", range(2))
def test_the_ceiling_of_a_deep_models_generate_is_how_far_rounding_moves_its_logits(seed):
    with pytest.warns(UserWarning, match="half a rounding of the embeddings") as caught:
        bb.assert_model(rounding_by_shape(deep(seed=seed)), n=16)
    off, sway = re.search(r"up to ([\d.]+)%, and half.* ([\d.]+)%", str(caught[0].message)).groups()
    assert 10 < float(off) <= float(sway)
    with pytest.raises(AssertionError, match="^generate"):
        bb.assert_model(scaling_generate(deep(seed=seed), 1.1 + float(sway) / 100), n=16)


def test_that_ceiling_is_not_for_a_layers_cache_for_experts_or_for_a_given_atol():
    with pytest.raises(AssertionError, match="(?s)cached decoding.*output 7 is off"):
        bb.assert_model(spoilt_at(deep(), 7, 0.2, times=1), n=16)
    with pytest.raises(AssertionError, match="^generate"):
        bb.assert_model(scaling_generate(deep("mixtral"), 1.2), n=16)
    with pytest.raises(AssertionError, match="^generate"):
        bb.assert_model(scaling_generate(deep(), 1.2), n=16, atol=1)


def test_in_a_model_of_two_layers_that_ceiling_stays_at_10_percent():
    llama = tiny.built(tiny.small("llama", num_hidden_layers=2, initializer_range=0.15))
    with pytest.raises(AssertionError, match="^generate"):
        bb.assert_model(scaling_generate(llama.bfloat16(), 1.15), n=16)


def test_a_ceiling_that_cannot_be_measured_stays_at_10_percent():
    llama = scaling_generate(deep(), 1.2)
    is_measuring = llama.model.embed_tokens._forward_hooks
    out_of_memory(llama, lambda options: "logits_to_keep" in options and is_measuring)
    with pytest.raises(AssertionError, match="^generate.*other logits"):
        bb.assert_model(llama, n=16)
    assert not is_measuring


def test_a_model_that_is_not_repeatable_is_told_of_deterministic_algorithms():
    llama = model("llama")
    llama.model.layers[0].register_forward_hook(lambda m, a, out: out + torch.rand(()))
    with pytest.raises(ValueError, match=r"not repeatable.*use_deterministic_algorithms\(True\)"):
        bb.assert_model(llama, n=8)


def test_a_step_that_uses_16_bits_inside_is_told_the_type_that_it_was_judged_in():
    llama, ids = rounding_by_shape(model("llama", 2).bfloat16()), torch.arange(3, 19)

    def step(ids, cache):
        out = llama(ids[None], cache=cache, use_cache=True)
        return out.logits[0].float().log_softmax(-1), out.cache

    for stack in (None, "full*2"):
        with pytest.raises(AssertionError, match="judged in float32.*16-bit.*atol="):
            bb.assert_stream(step, ids, stack)
    bb.assert_stream(step, ids, atol=0.05)


def test_the_manuals_pytest_flags_do_not_hide_what_was_let_pass():
    manual = (ROOT / "docs/audit.md").read_text(encoding="utf-8")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for start in re.findall('-W "ignore:(.*?)"', manual):
            warnings.filterwarnings("ignore", re.escape(start))
        bb.assert_model(spoilt_at(model("mixtral").bfloat16(), 7, 1.0, times=1), n=12)
    (warning,) = caught
    assert re.search(r"the cache: up to (99|100).*%, but not on other tokens", str(warning.message))


def mixtral(seed):
    keys = {"hidden_size": 128, "num_local_experts": 8, "initializer_range": 0.06}
    keys = tiny.small("mixtral", num_hidden_layers=6, intermediate_size=128, **keys)
    return tiny.built(keys, seed, attention="sdpa").bfloat16()


def test_a_change_of_expert_in_bfloat16_is_told_from_a_fault():
    said = []
    for seed in range(3):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            bb.assert_model(mixtral(seed), n=24)
        said += [str(x.message) for x in caught]
    assert any("another expert" in text for text in said)
    with pytest.raises(AssertionError, match="^layer 5, full: cached decoding"):
        bb.assert_model(losing_its_cache(mixtral(0), 9), n=12)
    with pytest.raises(AssertionError, match="left-padded row"):
        bb.assert_model(ignoring_its_mask(mixtral(0)), n=12)


@pytest.mark.parametrize(("name", "fails"), [("mixtral", False), ("mistral", True)])
def test_only_experts_excuse_a_padded_row_that_is_wrong_on_one_draw(name, fails):
    built, batches = model(name).bfloat16(), []

    def wrong_once(module, args, out):
        batches.append(len(out))
        return 2 * out if batches.count(2) == 1 else out

    built.lm_head.register_forward_hook(wrong_once)
    with (
        pytest.raises(AssertionError, match="left-padded")
        if fails
        else pytest.warns(UserWarning, match="left-padded row in a batch: up to 100%, but not on")
    ):
        bb.assert_model(built, n=8)


def test_in_float32_a_difference_that_moves_but_never_goes_is_a_fault():
    built = model("mixtral")

    def drop_some_tokens(module, args, out):  # as an expert with a capacity does, in one pass only
        return out * (args[0][..., :1] < 0) if out.shape[1] > 1 else out

    built.model.layers[0].mlp.register_forward_hook(drop_some_tokens)
    with pytest.raises(AssertionError, match="cached decoding differs"):
        bb.assert_model(built, n=24)


@pytest.mark.parametrize("stays", [False, True])
def test_among_experts_a_faint_extra_move_counts_only_if_it_stays_at_its_place(stays):
    built = model("mixtral", sliding_window=4)

    def jitter(module, args, out):  # input 0 moves a far output by a few roundings
        draw = int(1e6 * args[0][0, 0, 0].abs())
        if out.shape[1] == 24:
            out[0, 20 if stays else 8 + draw % 16] *= 1 + 1e-6 * args[0][0, 0].sign()
        return out

    built.model.layers[0].register_forward_hook(jitter)
    with pytest.raises(AssertionError, match="extra past") if stays else nullcontext():
        bb.assert_model(built, n=24)


@pytest.mark.parametrize("draws", [1, 99])
def test_in_float32_a_small_difference_in_generate_must_stay_at_its_position(draws):
    llama, runs = model("llama"), []
    generate = llama.generate

    def slightly_off(**options):
        out = generate(**options)
        runs.append(out)
        if len(runs) <= draws and len(getattr(out, "logits", None) or ()) > 3:
            out.logits[3].mul_(1.0001 if len(runs) == 1 else 1.00005)  # the limit is 1.00007
        return out

    llama.generate = slightly_off
    with (
        pytest.warns(UserWarning, match="(?s)taken for rounding.*up to 0.01%$")
        if draws == 1
        else pytest.raises(AssertionError, match="(?s)^generate.*output 4 is off")
    ):
        bb.assert_model(llama, n=8)
