"""`assert_model` on what users do: decode to the end, leave position_ids out, run a batch."""

import random
import warnings
from contextlib import nullcontext

import pytest
import torch
import transformers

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


def test_a_padded_row_is_also_tried_in_a_batch_of_one():
    def reading_the_pads_of_a_lone_row(built):
        def ignore(module, args, options):
            is_lone = len(options["input_ids"]) == 1
            return args, options | ({"attention_mask": None} if is_lone else {})

        built.model.register_forward_pre_hook(ignore, with_kwargs=True)
        return built

    llama = reading_the_pads_of_a_lone_row(model("llama"))
    assert sweep.padding_error(llama, in_a_batch_of=1) > 0.1 > 1e-5 > sweep.padding_error(llama)
    with pytest.raises(AssertionError, match="a left-padded row in a batch of one"):
        bb.assert_model(llama, n=12)
    lfm2 = model("lfm2", 2, layer_types=["conv", "full_attention"])
    with pytest.warns(UserWarning, match="a left-padded row in a batch of one"):
        bb.assert_model(reading_the_pads_of_a_lone_row(lfm2), n=12)


def around(inner, key, as_a_dict):
    """A model whose own code keeps its text decoder's config under that key."""

    class Config(transformers.PretrainedConfig):
        model_type = "pictures_and_text"

    class Around(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(Config())
            setattr(self.config, key, inner.config.to_dict() if as_a_dict else inner.config)
            self.language_model = inner

        def get_input_embeddings(self):
            return inner.get_input_embeddings()

        def forward(self, input_ids, cache=None, position_ids=None, **options):
            return inner(input_ids, cache=cache, position_ids=position_ids, **options)

    return Around()


@pytest.mark.parametrize("as_a_dict", [False, True])
@pytest.mark.parametrize("key", ["llm_config", "text_config"])
def test_the_text_config_is_found_where_the_reader_finds_it(key, as_a_dict, monkeypatch):
    gpt2, calls = tiny.built(tiny.small("gpt2", n_layer=1, n_positions=20)), []
    gpt2.transformer.wte.register_forward_hook(lambda m, a, out: calls.append(out.shape[1]))
    warnings.filterwarnings("ignore", f"read {key} alone|the model has no head")
    bb.assert_model(around(gpt2, key, as_a_dict))
    assert max(calls) == 20

    monkeypatch.setattr("blindband.audit.model.positions.WIDEST", 8)
    mistral = model("mistral", sliding_window=30)
    with pytest.raises(ValueError, match=f"{key}={{'sliding_window': 8}}"):
        bb.assert_model(around(mistral, key, as_a_dict), n=12)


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


def test_a_state_that_stops_short_past_48_tokens_gets_a_warning_and_one_that_fades_gets_none():
    with pytest.warns(UserWarning, match="(?s)or is cut off.*to tell which"):
        bb.assert_model(model("mistral", sliding_window=100), n=150, stack="ssm")
    bb.assert_model(model("mamba2"), n=250)


@pytest.mark.parametrize("row", [0, 1])
def test_each_row_of_a_batch_is_held_against_itself_alone(row):
    def one_mask_for_all(module, args, options):
        if (mask := options.get("attention_mask")) is not None and len(mask) > 1:
            most_padded_first = mask.sum(1).argsort()
            return args, options | {"attention_mask": mask[most_padded_first[[row, row]]]}

    llama = model("llama")
    llama.model.register_forward_pre_hook(one_mask_for_all, with_kwargs=True)
    with pytest.raises(AssertionError, match="a left-padded row" if row else "the row beside"):
        bb.assert_model(llama, n=12)


def test_a_batch_is_also_run_with_the_models_own_prefill_chunk_size():
    def unmasked_in_a_later_chunk(module, args, options):
        cache, is_chunk = options.get("cache"), options["input_ids"].shape[1] > 1
        if is_chunk and cache is not None and cache.get_seq_length():
            return args, options | {"attention_mask": None}

    llama = model("llama")
    llama.model.register_forward_pre_hook(unmasked_in_a_later_chunk, with_kwargs=True)
    bb.assert_model(llama, n=24)
    llama.generation_config.prefill_chunk_size = 5
    with pytest.raises(AssertionError, match="(?s)left-padded.*own prefill_chunk_size=5"):
        bb.assert_model(llama, n=24)


@pytest.mark.parametrize(("name", "fails"), [("falcon_mamba", True), ("llama", False)])
def test_a_subclass_that_hands_on_its_keywords_has_its_cache_checked(name, fails):
    built = model(name)

    class Logging(type(built)):
        def forward(self, input_ids=None, **kwargs):
            return super().forward(input_ids, **kwargs)

    class Inheriting(Logging):
        pass

    built.__class__ = Inheriting
    with pytest.raises(AssertionError, match="several tokens") if fails else nullcontext():
        bb.assert_model(built, n=12)


def test_minimax_is_run_past_its_block_size_and_a_model_with_no_state_is_not():
    minimax = model("minimax", 2, block_size=300)
    for built, longest in ((minimax, 319), (model("llama", block_size=300), 275)):
        calls = []
        built.model.embed_tokens.register_forward_hook(
            lambda m, a, out, calls=calls: calls.append(out.shape[1])
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            bb.assert_model(built)
        assert max(calls) == longest


def test_what_the_users_last_generate_left_on_the_model_is_neither_used_nor_changed():
    llama, lengths = model("llama"), set()
    settings = {"cache_implementation": "static", "disable_compile": True}
    out = llama.generate(
        torch.tensor([[3, 4]]), max_new_tokens=99, min_new_tokens=99, **settings, **sweep.GREEDY
    )
    llama._cache = forcing.cache_in(out)  # as transformers 4.57 keeps it
    before = dict(vars(llama))

    def note(module, args, options):
        if forcing.is_static(cache := options.get("cache")):
            lengths.add(cache.layers[0].max_cache_len)
            assert not hasattr(llama, "_cache")

    with llama.register_forward_pre_hook(note, with_kwargs=True):
        bb.assert_model(llama, n=8)
    assert max(lengths) <= 8 and vars(llama) == before


def test_a_setting_that_this_version_of_generate_lacks_is_not_passed_to_it():
    llama = model("llama")
    llama.generation_config.update(max_cache_len=7)
    llama.generation_config.from_a_later_version = 7
    assert forcing.own_setting(llama, "max_cache_len") == 7
    assert forcing.own_setting(llama, "from_a_later_version") is None


@pytest.mark.parametrize("cache", [None, "static"])
def test_an_error_of_generate_is_told_in_full(cache):
    llama, error = model("llama"), RuntimeError("while compiling: " * 50 + "\nno such header")
    generate = llama.generate

    def failing(**options):
        if options["cache_implementation"] == cache:
            raise error
        return generate(**options)

    llama.generate = failing
    if cache:
        with pytest.warns(UserWarning, match="no such header"):
            bb.assert_model(llama, n=8)
    else:
        with pytest.raises(AssertionError, match="no such header") as caught:
            bb.assert_model(llama, n=8)
        assert caught.value.__cause__ is error


@pytest.mark.parametrize("on_a_chunk", [True, False])
def test_chunked_false_is_suggested_only_if_the_call_that_raised_was_a_chunk(on_a_chunk):
    llama, sizes = model("llama"), []

    def limited(module, args, options):
        size, cache = options["input_ids"].shape[1], options.get("cache")
        is_resumed = cache is not None and cache.get_seq_length()
        sizes[:] = [*sizes, size] if is_resumed else []
        assert max(sizes, default=1) == 1 or (size > 1 and not on_a_chunk), "no page is free"

    llama.register_forward_pre_hook(limited, with_kwargs=True)
    with pytest.raises(ValueError, match="no page is free") as caught:
        bb.assert_model(llama, n=24)
    assert ("chunked=False" in str(caught.value)) == on_a_chunk
