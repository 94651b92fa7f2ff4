import itertools
import json
import re
import warnings

import pytest

import blindband as bb
from blindband.read.known_families import ALL_FULL, FAMILIES
from blindband.tests.read.configs import CASES, KIMI, ON, C, F, S, config

pytestmark = pytest.mark.filterwarnings("error", "ignore:this is the pass over the prompt")
DECODER = {"architectures": ["NovelForCausalLM"], "num_attention_heads": 8}


@pytest.mark.parametrize(("keys", "text"), CASES, ids=[keys["model_type"] for keys, _ in CASES])
def test_each_family_is_read_by_its_own_rule(keys, text):
    assert bb.from_config(keys) == bb.parse(text)


def test_every_family_has_a_case():
    assert {keys["model_type"] for keys, _ in CASES} >= set(FAMILIES) - set(ALL_FULL)


@pytest.mark.parametrize(
    ("keys", "text", "note"),
    [
        (config("llama", 2, 6), "full*2", "sliding_window is ignored.*cache"),
        (config("qwen2", 2, 6, max_window_layers=0), "full*2", "sliding_window is ignored"),
        (config("mistral", 1, 6, use_sliding_window=False), "window(6)", "use_sliding_window"),
        (config("mixtral", 2, 6, layer_types=[F, S]), "window(6)*2", "layer_types"),
        (config("gemma2", 2, 6, sliding_window_pattern=1), "window(6), full", "pattern"),
        (config("gemma3", w=9, text_config={"num_hidden_layers": 1}), "window(4096)", "outside"),
        (config("llava", text_config=config("mistral", 2, 6)), "window(6)*2", "text_config alone"),
        (config("novel", 3, None, num_local_experts=8, **DECODER), "full*3", "assumed all-to-all"),
        (config("qwen2", 2, 6, **ON), "full*2", "max_window_layers"),
        (config("phi", 2, 6, layer_types=[F, S]), "full*2", "is ignored"),
        (
            config("novel", 3, 6, layer_types=[S, F, "mamba"], mamba_d_state=4),
            "window(6), full, ssm",
            "assumed that layer_types",
        ),
        (
            config("novel", layer_types=[C, "conv"], attention_chunk_size=8, conv_kernel=3),
            "chunk(8), conv(3)",
            "assumed that layer_types",
        ),
        (config("novel", n_layer=2, rope_scaling={"factor": [1, 2]}), "full*2", "assumed"),
    ],
)
def test_an_ignored_key_or_an_assumption_gets_a_note(keys, text, note):
    with pytest.warns(UserWarning, match=note):
        assert bb.from_config(keys) == bb.parse(text)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"n_layers": 2}, "model_type"),
        (config("novel", **DECODER), "num_hidden_layers"),
        (config("novel", 2, 6, **DECODER), "sliding_window"),
        (config("novel", 2, mixers=[0, 1], **DECODER), "mixers"),
        (config("novel", 2, attn_config={"block_sparse": True}), "attn_config.block_sparse"),
        (config("novel", 2, architectures=["NovelForMaskedLM"]), "architectures"),
        (config("bert", 2), "encoder"),
        (config("roberta", 2, architectures=["RobertaForCausalLM"]), "is_decoder"),
        (config("novelbert", 2, is_decoder=False, **DECODER), "is_decoder"),
        (config("big_bird", 2, is_decoder=True), "attention_type"),
        (config("bart", decoder_layers=2), "is_encoder_decoder"),
        (config("cpmant", 2), "two-sided"),
        (config("paligemma", text_config=config("gemma2", 2)), "two-sided"),
        (config("novel", 8, layer_group_size=8, **DECODER), "layer_group_size"),
        (config("novel", 8, linear_key_head_dim=8, **DECODER), "linear_key_head_dim"),
        (config("novel", 8, cca_time0=2, **DECODER), "cca_time0"),
        (config("novel", 2, 6, layer_types=[S, F], cca_time0=2), "cca_time0"),
        (config("novel", 2, 6, layer_types=[S, F], n_loops=2), "n_loops"),
        (config("novel", 2, 6, layer_types=[S, F], conv_kernel_size=4), "conv_kernel_size"),
        (config("novel", 2, 6, layer_types=[S, F], num_sink_tokens=4), "num_sink_tokens"),
        (config("novel", 2, 6, layer_types=[S, F], window_size=7), "sliding_window"),
        (config("novel", 2, layer_types=[S, F]), "sliding_window is null or missing"),
        (config("novel", 3, 6, layer_types=[S, F]), "2 layers"),
        (config("novel", 2, 6, layer_types=[F, "hybrid_sliding"]), "hybrid_sliding"),
        (config("novel", 2, layer_types=[F, "indexed_attention"]), "indexed_attention"),
        (config("deepseek_v32", 2), "from the data"),
        (config("deepseek_v3", 2, index_topk=8), "index_topk"),
        (config("mpt", attn_config={"prefix_lm": True}), "prefix_lm"),
        (config("moshi", 2), "no rule"),
        (config("mistral3", text_config={"num_hidden_layers": 2}), "layer_types"),
        (config("lfm2_moe", 2), "layer_types"),
        (config("mimo_v2_flash", 2, hybrid_layer_pattern=[1, 0]), "hybrid_layer_pattern"),
        (config("kimi_linear", 4, linear_attn_config=KIMI), "linear_attn_config"),
        (config("dory", 4), "n_input_layers"),
        (config("dory", n_recurrent_loops=10**9), "n_recurrent_loops"),
        (config("recurrent_gemma", 3, None, attention_window_size=6), "sliding_window"),
        (config("bart", 2, is_encoder_decoder=True), "is_encoder_decoder"),
        (config("mistral", 2, is_causal=False), "is_causal"),
        (config("mistral", 2, per_layer_config={"0": {"sliding_window": 3}}), "per_layer_config"),
        (config("mistral", 10**10), "num_hidden_layers"),
        (config("mistral", 2, "4096"), "sliding_window"),
        (config("mistral", 2, float("inf")), "sliding_window"),
        (config("gemma2", 2, None), "sliding_window"),
        (config("gemma2", 3, layer_types=[F, S]), "2 layers"),
        (config("gemma2", 2, layer_types=[F, C]), "chunked_attention"),
        (config("gemma3_text", 2, use_bidirectional_attention=True), "two-sided"),
        (config("gemma4_text", 2, use_bidirectional_attention="all"), "two-sided"),
        (config("gemma4_text", 3, num_kv_shared_layers=1), "num_kv_shared_layers"),
        (config("gemma3n_text", 4), "num_kv_shared_layers"),
        (config("exaone4", 4, sliding_window_pattern="LLLG"), "sliding_window_pattern"),
        (config("qwen2", 2, layer_types=[F, S]), "use_sliding_window"),
        (config("novel", 2, 6, layer_types=[F, S], use_sliding_window=False), "window is off"),
        (config("novel", 2, 6, layer_types=[S, S], num_target_layers=8), "draft"),
        (config("qwen2", 2, use_sliding_window="false"), "true or false"),
        (config("smollm3", 3, 6, no_rope_layers=[0, 1], **ON), "no_rope_layers"),
        (config("gpt_neo", attention_types=[[["local"], 10**10]]), "attention_types"),
        (config("gpt_neo", attention_types=[[["local"], -(10**30)]]), "attention_types"),
        (config("gpt_neo", attention_types=[[["local"], -1e30]]), "attention_types"),
    ],
)
def test_a_refusal_names_the_key_and_offers_stack_text_only_for_a_causal_model(keys, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        bb.from_config(keys)
    reason, _, advice = str(caught.value).rpartition("; ")
    two_sided = re.search("two-sided|encoder", reason)
    assert ("a Mask" if two_sided else "stack text") in advice
    assert ("stack text" in advice) != bool(two_sided)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"num_attention_heads": None, "rope_scaling": None, "num_heads": 4},
            "no key such as num_attention_heads",
        ),
        ({"model_type": "rwkv9"}, "name, rwkv9,"),
        ({"model_type": "gla"}, "name, gla,"),
        ({"architectures": ["GatedDeltaNetForCausalLM"]}, "GatedDeltaNet"),
        ({"architectures": ["GLAForCausalLM"]}, "GLAFor"),
        ({"auto_map": {"AutoModel": "modeling_retnet.Novel"}}, "modeling_retnet"),
        ({"attn_mode": "chunk"}, "attn_mode"),
        ({"mixer": {"kinds": ["mha", "mamba2", "mha"]}}, "mixer.kinds"),
        ({"total_ut_steps": 4}, "total_ut_steps"),
        ({"num_repeats": 2}, "num_repeats"),
    ],
)
def test_full_attention_is_assumed_only_with_evidence_and_no_sign_against_it(keys, cause):
    plain = config("bangla_glam", 2, rope_scaling={"type": "linear"}, hidden_act="silu", **DECODER)
    with pytest.warns(UserWarning, match="assumed all-to-all in every layer$"):
        assert bb.from_config(plain) == [bb.Full()] * 2
    with pytest.raises(ValueError, match=cause):
        bb.from_config(plain | keys)


def test_a_list_of_layers_excuses_no_sign_by_a_harmless_word_beside_it():
    plain = config("novel", 2, 6, layer_types=[S, F], global_head_dim=8, sliding_window_pattern=2)
    with pytest.warns(UserWarning, match="means what it does in other families$"):
        assert bb.from_config(plain) == bb.parse("window(6), full")
    signs = ["global", "mamba", "dilation", "sink", "loop", "sparse", "stride"]
    forms = ["num_{}_heads", "{}_n_heads", "{}_pattern", "{}_theta", "{}_every_n"]
    for sign, form in itertools.product(signs, forms):
        with pytest.raises(ValueError, match=form.format(sign)):
            bb.from_config(plain | {form.format(sign): 2})


@pytest.mark.parametrize(
    "keys",
    [
        config("novel", 2, **DECODER),
        config("novel", 2, 6, layer_types=[S, F]),
        config("novel", text_config=config("llama", 2)),
    ],
)
def test_an_assumption_lists_the_keys_that_the_reader_does_not_know(keys):
    with pytest.warns(UserWarning, match="assumed.*does not know these keys: zeta, fold$"):
        bb.from_config(keys | {"zeta": 3, "hidden_size": 8, "fold": False, "unset": None})


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "smollm3"])
def test_no_layer_slides_with_use_sliding_window_off(name):
    keys = config(name, 4, 6, max_window_layers=2, use_sliding_window=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert bb.from_config(keys) == [bb.Full()] * 4
        assert bb.Window(6) in bb.from_config(keys | ON)


def naming(path):
    """The two places where a file names a class."""
    return {"architectures": [path.rpartition(".")[2]]}, {"auto_map": {"AutoModel": f"a--{path}"}}


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("qwen3", "Qwen3ForSequenceClassification"),
        ("qwen3_moe", "modeling.Qwen3MoeModel"),
        ("qwen2", "Qwen2ForProcessRewardModel"),
        ("llama", "LLaMAForCausalLM"),
        ("gpt-sw3", "GPT2LMHeadModel"),
        ("bitnet", "BitNetForCausalLM"),
        ("gemma3_text", "Gemma3TextModel"),
    ],
)
def test_the_familys_body_and_any_head_on_it_are_its_own(name, own):
    plain = config(name, 2, **({"layer_types": [F, F]} if "gemma" in name else {}))
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        assert all(bb.from_config(plain | x) == bb.from_config(plain) for x in naming(own))
    assert not any("assumed" in str(note.message) for note in notes)


@pytest.mark.parametrize("other", ["NovelForCausalLM", "LlamaModel", "MistralForCausalLMPlus"])
def test_any_other_class_makes_the_stack_an_assumption_and_a_sign_beside_it_a_refusal(other):
    for keys in naming(other):
        keys |= config("mistral", 2, 6)
        with pytest.warns(UserWarning) as notes:
            assert bb.from_config(keys) == [bb.Window(6)] * 2
        assert re.match(f"{other} is not a class of the mistral.*assumed", str(notes[0].message))
        for key in ("draft_vocab_size", "eagle_config", "target_hidden_size", "medusa_num_heads"):
            with pytest.raises(ValueError, match=f"{key} is a sign of a draft model"):
                bb.from_config(keys | {key: 4})
        for key in ("use_bidirectional_attention", "mask_token_id", "non_causal"):
            with pytest.raises(ValueError, match=f"{other}.*{key} is a sign of two-sided"):
                bb.from_config(keys | {key: True})


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("EagleMistralForCausalLM", "draft"),
        ("MistralForCausalLMEagle3", "draft"),
        ("FlashDraftModel", "draft"),
        ("MistralMTPModel", "draft"),
        ("MistralBiModel", "two-sided"),
        ("MistralEncoderModel", "two-sided"),
        ("MistralForMaskedLM", "two-sided"),
        ("mistral.MistralBidirectionalModel", "two-sided"),
    ],
)
def test_a_class_whose_name_is_a_sign_is_refused(path, cause):
    for keys in naming(path):
        with pytest.raises(ValueError, match=f"{path.rpartition('.')[2]} .*{cause}"):
            bb.from_config(config("mistral", 2, 6, **keys))


def test_a_wrappers_class_is_no_sign_for_the_text_model_inside():
    keys = config("eagle_vl", text_config=config("llama", 2), architectures=["EagleVLForCausalLM"])
    with pytest.warns(UserWarning, match="text_config alone"):
        assert bb.from_config(keys) == [bb.Full()] * 2


def test_a_window_is_an_assumption_if_the_repository_has_code_of_its_own():
    remote = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
    assert bb.from_config(config("phi3", 2, None, **remote)) == [bb.Full()] * 2
    with pytest.warns(UserWarning, match="repository's own code: assumed"):
        assert bb.from_config(config("phi3", 2, 6, **remote)) == [bb.Window(6)] * 2


@pytest.mark.parametrize("key", ["sliding_window", "window_size", "max_window_layers"])
def test_an_unknown_familys_window_is_no_sign_if_it_is_switched_off(key):
    keys = config("novel", 2, **DECODER) | {key: 6}
    with pytest.warns(UserWarning) as notes:
        assert bb.from_config(keys | {"use_sliding_window": False}) == [bb.Full()] * 2
    assert "assumed all-to-all" in str(notes[0].message)
    for others in ({}, ON, {"use_sliding_window": False, "chunk_size": 4}):
        with pytest.raises(ValueError, match="may change its reach"):
            bb.from_config(keys | others)


@pytest.mark.parametrize("name", [*ALL_FULL, "longcat_flash", "mllama_text_model"])
def test_a_stray_window_in_any_all_full_family_is_said_to_act_on_the_cache(name):
    keys = config(name, w=6, **FAMILIES[name].causal_only_if)
    with pytest.warns(UserWarning, match="sliding_window is ignored.*cache does evict"):
        bb.from_config(keys)


def test_the_cache_is_not_blamed_where_a_list_of_layers_overrules_the_window():
    for keys in (config("llama", 2, 6, layer_types=[F, F]), config("jamba", 2, 6)):
        with pytest.warns(UserWarning, match="is ignored") as notes:
            bb.from_config(keys)
        assert not any("evict" in str(note.message) for note in notes)


class ConfigObject:
    def to_dict(self):
        return config("mistral", 2, 6, layer_types=[F, S])


@pytest.mark.parametrize(
    "source", [ConfigObject(), config("llava", text_config=ConfigObject().to_dict())]
)
def test_only_a_whole_mistral_file_with_a_list_becomes_ministral(source):
    with pytest.warns(UserWarning, match="layer_types is ignored|text_config alone"):
        assert bb.from_config(source) == [bb.Window(6)] * 2


def test_a_models_name_and_a_gguf_file_get_the_line_that_would_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + bytes(2**25))
    for source, line in {
        "google/gemma-2-9b": "AutoConfig.from_pretrained('google/gemma-2-9b')",
        "m.gguf": "AutoConfig.from_pretrained('.', gguf_file='m.gguf')",
        "missing/config.json": "cannot read",
    }.items():
        with pytest.raises(ValueError, match=re.escape(line)):
            bb.from_config(source)


def test_qwen_vl_reads_its_outer_keys_only_when_it_has_no_text_config():
    flat = config("qwen2_5_vl", 2, 6, max_window_layers=1, **ON)
    assert bb.from_config(flat) == bb.parse("full, window(6)")
    with pytest.warns(UserWarning, match="outside text_config"):
        assert bb.from_config(flat | {"text_config": {"num_hidden_layers": 3}}) == [bb.Full()] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    keys = config("gemma3", text_config={"num_hidden_layers": 2.0, "limit": float("inf")})
    text = json.dumps(keys, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    for path in (tmp_path, str(tmp_path / "config.json")):
        assert bb.from_config(path) == [bb.Window(4096)] * 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "not JSON"), (b"\xff\x00\xfe", "not JSON"), (b"[1]", "object"), (b" " * 2**25, "large")],
    ids=["empty", "binary", "list", "huge"],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, data, cause):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        bb.from_config(tmp_path)


SIGNALS = {
    "sliding_windows": [0, 6, 3, 3],
    "rswa_window": 128,
    "use_cla": True,
    "num_loops": 2,
    "total_ut_steps": 4,
    "kv_sharing_modes": ["own", "reuse"],
    "num_shared_kv_layers": 1,
    "attn_config": {"local_window": 55},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("keys", [keys for keys, _ in CASES if "text_config" not in keys])
def test_no_known_family_passes_over_a_window_a_loop_or_a_shared_cache(keys):
    for key, value in SIGNALS.items():
        with pytest.raises(ValueError, match=key):
            bb.from_config(keys | {key: value})
        assert bb.from_config(keys | {key: None}) == bb.from_config(keys)


@pytest.mark.parametrize(
    "idle",
    [
        {"sliding_windows": [6, 6, 6, 0]},
        {"sliding_window_layers": [0, 1, 2]},
        {"interleaved_sliding_window": 6},
        {"mtp_sliding_windows": [3]},
        {"use_cla": False, "cla_share_factor": 2},
        {"num_loops": 1},
        {"swa_attention_sink_enabled": True, "swa_qk_norm": True},
        {"no_repeat_ngram_size": 3},
        {"dual_chunk_attention_config": {"chunk_size": 262144, "local_size": 8192}},
    ],
)
def test_a_signal_that_changes_nothing_is_not_refused(idle):
    assert bb.from_config(config("exaone_moe", 4, 6, **idle)) == bb.parse("window(6)*3, full")


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        (config("dory", recurrent_kv_cache_mode="last_loop"), "recurrent_kv_cache_mode"),
        (config("kimi_linear", 4, linear_attn_config=[1]), "linear_attn_config"),
        (config("hunyuan_v1_moe", 2, cla_share_factor=2, use_cla=True), "use_cla"),
        (config("novel", 2, use_cla=True, **DECODER), "use_cla"),
    ],
)
def test_a_value_that_has_no_rule_is_refused_by_name(keys, key):
    with pytest.raises(ValueError, match=key):
        bb.from_config(keys)
