"""`assert_model` on what users do: decode to the end, leave position_ids out, load 16 bits."""

import random
import warnings
from contextlib import nullcontext

import pytest
import torch

import blindband as bb
from blindband.audit.model import forcing
from peers import sweep, tiny

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def model(name, depth=1, **keys):
    return tiny.stirred(tiny.built(tiny.small(name, num_hidden_layers=depth, **keys)))


def losing_its_cache(built, at, only_if=lambda options: True):
    """The values that are cached are lost once a single token has made them that many."""

    def lose(module, args, options, out):
        cache, is_single = out.get("cache"), options["input_ids"].shape[1] == 1
        if cache is not None and is_single and cache.get_seq_length() == at and only_if(options):
            cache.layers[-1].values.zero_()

    built.register_forward_hook(lose, with_kwargs=True)
    return built


@pytest.mark.parametrize(
    ("name", "keys", "at"),
    [
        ("mistral", {"sliding_window": 400}, 256),
        ("llama", {}, 128),
        ("llama", {}, random.Random(0).randrange(49, 186)),
    ],
)
def test_a_cache_that_is_lost_far_from_any_edge_is_found(name, keys, at):
    with pytest.raises(AssertionError, match=f"(?s)cached decoding.*output {at} is off"):
        bb.assert_model(losing_its_cache(model(name, **keys), at))


@pytest.mark.parametrize(("own", "kind", "at"), [(None, "Dynamic", 300), ("static", "Static", 300)])
def test_generate_decodes_to_the_end_with_the_cache_that_users_get(own, kind, at):
    def in_generate(options):
        return "logits_to_keep" in options and kind in type(options["cache"]).__name__

    mistral = losing_its_cache(model("mistral", sliding_window=320), at, in_generate)
    mistral.generation_config.cache_implementation = own
    with pytest.raises(
        AssertionError, match=f"(?s)^generate, with the {own or 'default'}.*{at} is"
    ):
        bb.assert_model(mistral)


@pytest.mark.parametrize("chunk", [256, 300])
def test_a_state_that_is_dropped_between_a_scans_chunks_is_found(chunk):
    mamba = model("mamba2", chunk_size=chunk)
    mixer = mamba.backbone.layers[0].mixer

    def afresh_in_each_chunk(module, args, options, out):
        if out.shape[1] <= chunk:
            return out
        return torch.cat([out[:, :chunk], mixer.forward(args[0][:, chunk:])], dim=1)

    mixer.register_forward_hook(afresh_in_each_chunk, with_kwargs=True)
    with pytest.raises(AssertionError, match=f"^layer 0, ssm.*\n.*output {chunk} is off"):
        bb.assert_model(mamba)


@pytest.mark.parametrize(("n", "context", "longest"), [(20, 4096, 20), (None, 100, 100)])
def test_n_or_the_models_context_ends_the_run_sooner(n, context, longest):
    llama, calls = model("llama", max_position_embeddings=context), []
    llama.model.embed_tokens.register_forward_hook(lambda m, a, out: calls.append(out.shape[1]))
    bb.assert_model(llama, n)
    assert max(calls) == longest


def test_bambas_own_positions_restart_in_a_plain_loop():
    bamba = model("bamba", 2, attn_layer_indices=[1])
    assert sweep.cut_error(bamba, [2] + [1] * 20) > 1e-3
    with pytest.raises(AssertionError, match="(?s)cached decoding.*position_ids left out"):
        bb.assert_model(bamba, n=12)


def test_a_model_that_is_wrong_only_with_position_ids_is_told_so():
    llama = losing_its_cache(model("llama"), 5, lambda options: "position_ids" in options)
    with pytest.raises(AssertionError, match="with position_ids given"):
        bb.assert_model(llama, n=12)
    with pytest.raises(AssertionError) as caught:
        bb.assert_model(losing_its_cache(model("llama"), 5), n=12)
    assert "position_ids" not in str(caught.value)


def ignoring_its_mask(built):
    def ignore(module, args, options):
        return args, options | {"attention_mask": None}

    built.model.register_forward_pre_hook(ignore, with_kwargs=True)
    return built


def test_an_attention_model_that_ignores_its_mask_fails_and_one_with_a_convolution_warns():
    llama = ignoring_its_mask(model("llama"))
    assert sweep.padding_error(llama) > 0.1
    with pytest.raises(AssertionError, match="left-padded row"):
        bb.assert_model(llama, n=12)
    lfm2 = ignoring_its_mask(model("lfm2", 2, layer_types=["conv", "full_attention"]))
    with pytest.warns(UserWarning, match="left-padded row"):
        bb.assert_model(lfm2, n=12)


def test_a_generate_that_raises_fails_unless_only_the_forced_tokens_make_it():
    whisper = tiny.built(tiny.small("whisper", decoder_layers=2, encoder_layers=1))
    with pytest.raises(IndexError):
        whisper.generate(torch.tensor([[3, 4]]), max_new_tokens=2)
    with pytest.raises(AssertionError, match="(?s)default cache, does not run.*IndexError"):
        bb.assert_model(whisper, n=8)

    llama = model("llama")
    generate = llama.generate
    llama.generate = lambda **options: (
        1 / 0 if "logits_processor" in options else generate(**options)
    )
    with pytest.warns(UserWarning, match="ZeroDivisionError.*not checked"):
        bb.assert_model(llama, n=8)


def test_only_tokens_that_the_head_has_a_row_for_are_forced():
    llama = model("llama")
    llama.model.embed_tokens = torch.nn.Embedding(96, 32)  # as Mllama's has rows for images
    bb.assert_model(llama, n=12)


@pytest.mark.parametrize("name", ["static", "sliding_window", "hybrid_chunked"])
def test_the_static_cache_is_tried_under_each_name_and_at_the_models_own_length(name):
    llama, lengths = model("llama"), set()
    llama.generation_config.update(cache_implementation=name, max_cache_len=77)

    def note(module, args, options):
        if "Static" in type(cache := options.get("cache")).__name__:
            lengths.add(cache.layers[0].keys.shape[2] if cache.layers[0].is_initialized else 77)

    llama.register_forward_pre_hook(note, with_kwargs=True)
    bb.assert_model(llama, n=8)
    assert lengths == {77}


def test_logits_that_do_not_fit_are_compared_at_every_step(monkeypatch):
    monkeypatch.setattr(forcing, "KEPT_LOGITS", 100)
    monkeypatch.setattr(forcing, "LOGITS_A_PASS", 200)
    bb.assert_model(model("llama"), n=12)
    faulty = losing_its_cache(model("llama"), 7, lambda options: "logits_to_keep" in options)
    with pytest.raises(AssertionError, match="(?s)^generate.*output 7 is off"):
        bb.assert_model(faulty, n=12)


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
        else pytest.warns(UserWarning, match="up to 100%, but not when the tokens are drawn again")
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
        pytest.warns(UserWarning, match="drawn again. That was taken for rounding$")
        if draws == 1
        else pytest.raises(AssertionError, match="(?s)^generate.*output 4 is off")
    ):
        bb.assert_model(llama, n=8)


def test_a_state_that_stops_short_past_48_tokens_gets_a_warning_and_one_that_fades_gets_none():
    with pytest.warns(UserWarning, match="(?s)or is cut off.*to tell which"):
        bb.assert_model(model("mistral", sliding_window=100), n=150, stack="ssm")
    bb.assert_model(model("mamba2"), n=250)


@pytest.mark.parametrize("times", [1, 99])
def test_in_a_long_16_bit_run_an_output_must_be_wrong_every_time(times):
    llama, spoilt = model("llama").bfloat16(), []

    def spoil(module, args, options, out):
        if options["position_ids"].tolist() != [[55]] or len(spoilt) >= times:
            return out
        spoilt.append(out)
        return 1.2 * out

    llama.model.layers[0].register_forward_hook(spoil, with_kwargs=True)
    with (
        pytest.warns(UserWarning, match="drawn again. That was taken for rounding$")
        if times == 1
        else pytest.raises(AssertionError, match="output 55 is off")
    ):
        bb.assert_model(llama, n=60)
