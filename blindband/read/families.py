"""What each model family's layers read, as of transformers 5.27. peers/sweep.py measures it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from . import rules
from .rules import Keys, Rule, always, every, full_if, switched, uniform, with_rope

DEPTH = "num_hidden_layers"


@dataclass(frozen=True)
class Family:
    depth: int | None  # the default number of layers; None if the list's length decides
    rule: Rule | None = field(default=always("F"))  # None if the file must have the list
    window: int | None = None  # the default sliding_window
    listed: str = ""  # the letters that an explicit list may hold; none if lists are ignored
    defaults: Mapping[str, Any] = field(default_factory=dict)
    lists: tuple[str, ...] = ("layer_types",)  # the keys of that list, strongest first
    expand: Callable[[Keys], tuple[str, list[Any]]] | None = None  # the list, from a short form
    depth_keys: tuple[str, ...] = (DEPTH,)  # strongest first
    window_keys: tuple[str, ...] = ("sliding_window",)
    needs: Mapping[str, object] = field(default_factory=dict)  # what makes it a causal decoder


PATTERN, INTERVAL, M = "sliding_window_pattern", "full_attention_interval", "max_window_layers"
GROUP, EVERY = "layer_group_size", "global_attn_every_n_layers"
ERGO = "global_attention_every_n_layers"
ROPE = {"no_rope_layer_interval": 4}
BLOCKS = ("layer_types", "layers_block_type")
from_m = switched(lambda c, depth: range(c.number(M, 0)))
even_below_m = switched(lambda c, depth: {*range(1, depth, 2), *range(c.number(M, 0), depth)})

GEMMA4 = Family(30, every(6), 512, "FW", {"num_kv_shared_layers": 0})
QWEN_VL = Family(80, from_m, 4096, "FW", {M: 80})
first_of_4 = full_if(lambda i, depth: i % 4 == 0)


def plain(depths: str, *depth_keys: str, **needs: object) -> dict[str, Family]:
    """Families with full attention in every layer, as `name:default depth`."""
    pairs, keys = (word.split(":") for word in depths.split()), depth_keys or (DEPTH,)
    return {name: Family(int(depth), depth_keys=keys, needs=needs) for name, depth in pairs}


ALL_FULL = {
    **plain("""
        apertus:32 apertus1p5_text:32 arcee:32 aria_text:32 axk1:61 biogpt:24 bitnet:30 cohere:40
        deepseek_v2:32 deepseek_v3:61 diffllama:16 emu3_text_model:32 ernie4_5:18 ernie4_5_moe:28
        falcon:32 flex_olmo:32 gemma:28 git:6 glm:40 glm4:40 glm4_moe:46 glm4_moe_lite:47
        gpt_neox:44 gpt_neox_japanese:32 granite:32 granitemoe:32 granitemoeshared:32 helium:24
        hunyuan_v1_dense:32 hunyuan_v1_moe:32 hy_v3:80 hyperclovax:32 internlm3:48 iquestcoder:80
        jais2:32 jetmoe:12 llama:32 minicpm3:62 minicpm5_moe:28 minimax_m2:62 nanochat:12
        nemotron:32 olmo:32 olmo2:32 olmoe:16 opt:12 param2moe:21 persimmon:36 phi:24 sarvam_mla:32
        sarvam_moe:19 seed_oss:64 solar_open:48 stablelm:32 youtu:32
    """),
    **plain("bloom:2 codegen:28 ctrl:48 gptj:28 openai-gpt:12", DEPTH, "n_layer"),
    **plain("gpt2:12 gpt-sw3:12 gpt_bigcode:12", DEPTH, "n_layer"),
    **plain("dbrx:24 mpt:24", DEPTH, "n_layers"),
    **plain("xglm:24", DEPTH, "num_layers"),
    **plain("exaone:32", "num_layers", DEPTH),
    **plain("trocr:12", DEPTH, "decoder_layers"),
    **plain(
        """
        bert:12 bert-generation:24 camembert:12 data2vec-text:12 electra:12 ernie:12
        megatron-bert:24 rembert:32 roberta:12 roberta-prelayernorm:12 roc_bert:12 roformer:12
        xlm-roberta:12 xlm-roberta-xl:36 xmod:12
    """,
        is_decoder=True,
    ),
    **plain("xlm:12", DEPTH, "n_layers", causal=True),
    **plain("big_bird:12", is_decoder=True, attention_type="original_full"),
    **plain(
        """
        bart:12 bigbird_pegasus:16 blenderbot:24 blenderbot-small:8 marian:12 mbart:12 mvp:12
        pegasus:12 plbart:6 whisper:4
    """,
        "decoder_layers",
        is_encoder_decoder=False,
    ),
}

FAMILIES = ALL_FULL | {
    "mistral": Family(32, uniform, 4096),
    "mixtral": Family(32, uniform),
    "phi3": Family(32, uniform),
    "phimoe": Family(32, uniform),
    "starcoder2": Family(30, uniform),
    "ministral3": Family(34, uniform),
    "ministral": Family(32, always("W"), 4096, "FW"),
    "qwen2": Family(32, from_m, 4096, "FW", {M: 28}),
    "qwen3": Family(32, from_m, 4096, "FW", {M: 28}),
    "qwen2_moe": Family(24, even_below_m, 4096, "FW", {M: 28}),
    "qwen3_moe": Family(24, switched(lambda c, depth: ()), 4096),
    "gemma2": Family(26, every(2), 4096, "FW"),
    "gemma3_text": Family(26, every(PATTERN), 4096, "FW", {PATTERN: 6}),
    "gemma3n_text": Family(35, every(5), 512, "FW", {"num_kv_shared_layers": 15}),
    "gemma4_text": GEMMA4,
    "gpt_oss": Family(36, every(2), 128, "FW"),  # its sinks are logits, not tokens
    "cohere2": Family(40, every(PATTERN), 4096, "FW", {PATTERN: 4}),
    "olmo3": Family(32, every(4), 4096, "FW"),
    "exaone4": Family(32, every(PATTERN), 4096, "FW", {PATTERN: 4}),
    "smollm3": Family(36, switched(with_rope), None, "FW", ROPE),
    "llama4_text": Family(48, rules.llama4, None, "FC", {"attention_chunk_size": 8192, **ROPE}),
    "gpt_neo": Family(
        24, window=256, listed="FW", lists=("attention_layers",), expand=rules.gpt_neo,
        depth_keys=(DEPTH, "num_layers"), window_keys=("window_size",),
    ),
    "recurrent_gemma": Family(
        26, rules.griffin, 2048, defaults={"block_types": ["recurrent", "recurrent", "attention"]},
        window_keys=("sliding_window", "attention_window_size"),
    ),
    "jamba": Family(32, rules.jamba, defaults={"attn_layer_period": 8, "attn_layer_offset": 4}),
    "mamba": Family(32, always("S")),
    "falcon_mamba": Family(32, always("S")),
    "mamba2": Family(64, always("S")),
    "rwkv": Family(32, always("S")),
    "falcon_h1": Family(32, always("S")),
    "bamba": Family(32, rules.bamba),
    "zamba2": Family(54, always("S"), listed="S", lists=BLOCKS),
    "granitemoehybrid": Family(32, always("S"), listed="FS", lists=BLOCKS[::-1]),
    "nemotron_h": Family(
        None, listed="FSP", defaults={"hybrid_override_pattern": "ME*-"}, lists=BLOCKS,
        expand=rules.nemotron,
    ),
    "qwen3_next": Family(48, every(INTERVAL, "S"), None, "FS", {INTERVAL: 4}),
    "qwen3_5_text": Family(32, every(INTERVAL, "S"), None, "FS", {INTERVAL: 4}),
    "minimax": Family(32, lambda c, depth: ("FS" * depth)[:depth], None, "FS"),
    "lfm2": Family(32, rules.lfm2, None, "FK", {"conv_L_cache": 3}),
    "lfm2_moe": Family(32, None, None, "FK", {"conv_L_cache": 3}),
    "lfm3": Family(24, lambda c, n: ("KKF" + "KWKF" * n)[:n], 256, "FWK", {"conv_L_cache": 7}),
    "qwen2_vl_text": QWEN_VL,
    "qwen2_5_vl_text": QWEN_VL,
    "qwen3_5_moe_text": Family(40, every(INTERVAL, "S"), None, "FS", {INTERVAL: 4}),
    "kimi_linear": Family(27, rules.kimi, None, "FS"),
    "olmo_hybrid": Family(32, full_if(lambda i, n: i % 4 == min(3, n - 1), "S"), None, "FS"),
    "bailing_hybrid": Family(42, every(GROUP, "S"), None, "FS", {GROUP: 6}),
    "lara_mini": Family(34, lambda c, n: ("SWSFW" * n)[:n], 512, "FWS"),
    "zamba": Family(76, always("S"), listed="S", lists=BLOCKS),
    "xlstm": Family(32, always("S"), depth_keys=("num_blocks", DEPTH)),
    "longcat_flash": Family(28, depth_keys=(DEPTH, "num_layers")),
    "mllama_text_model": Family(40, rules.mllama),
    "phi4_multimodal": Family(32, uniform),
    "vaultgemma": Family(26, every(2), 4096, "FW"),
    "gemma4_unified_text": replace(GEMMA4, window=1024),
    "diffusion_gemma_text": Family(30, every(6), 512, "FW"),
    "mimo_v2_flash": Family(
        48, full_if(lambda i, n: i == 0 or i % 6 == 5), 129, "FW",
        window_keys=("sliding_window_size", "sliding_window"),
    ),
    "dory": Family(
        36, rules.dory, 1024,
        defaults={"n_input_layers": 8, "n_output_layers": 8, "n_recurrent_loops": 2},
    ),
    "afmoe": Family(32, every(EVERY), 1024, "FW", {EVERY: 4}),
    "beam": Family(52, full_if(lambda i, n: i % 6 == 5 or i == n - 1), 512, "FW"),
    "cohere2_moe": Family(
        40, rules.cohere2_moe, 4096, "FW",
        {PATTERN: 4, f"prefix_dense_{PATTERN}": 1, "first_k_dense_replace": 0},
    ),
    "cwm": Family(64, first_of_4, 8192, "FW"),
    "dots1": Family(62, rules.dots1, 4096, "FW", {M: 62}),
    "ergo": Family(
        64, every(ERGO), 512, "FW", {ERGO: 4},
        window_keys=("local_attention_window", "sliding_window"),
    ),
    "exaone_moe": Family(32, every(PATTERN), 4096, "FW", {PATTERN: 4}),
    "flint": Family(49, full_if(lambda i, n: i in (0, n - 1) or i % 4 == 1), 513, "FW"),
    "granite_swa": Family(24, first_of_4, 128, "FW"),
    "granitemoe_swa": Family(32, first_of_4, 128, "FW"),
    "kolibri1": Family(50, every(5), 513, "FW"),
    "laguna": Family(40, always("F"), 512, "FW"),
    "mellum": Family(28, always("F"), 1024, "FW"),
    "modernbert-decoder": Family(
        22, rules.modernbert, 128, "FW", {EVERY: 3},
        window_keys=("sliding_window", "local_attention"),
    ),
}  # fmt: skip

# Types in transformers that are not all-full by default. Only their layer_types can be read.
NEED_LIST = """
    aya_vision cohere2_vision cohere_compass_text exaone4_5 idefics2 jev lfm2_vl lfm3_vl minicpm_ocr
    minicpmv4_6 minicpmv4_7 minimax_m3_vl_text mistral3 muse_glimmer_text muse_spark_text
    nemo_speechlm nemotron_h_omni qwen2_5_omni_text shieldgemma2 step3p5 voxtral_realtime_text
"""
REFUSED = {
    "is two-sided, in the prompt at least": """
        cpmant embedding_gemma2_text florence2 hrm_text modernbert paligemma t5gemma2_text ultrabert
        xlnet""",
    "chooses its keys from the data (layer_types, index_topk or the like)": """
        axk2 deepseek_v32 deepseek_v4 doge dots3_note_text glm5_next_text glm_moe_dsa hy_v4
        hy_v4_vl_text kolibri1_1 mistral_large4_text qwen4_exp_text qwen4_moe_text qwen4_text
        reformer""",
    "has convolutions beside its attention (hybrid or hybrid_sliding in layer_types)": """
        inkling_mm_model inkling_text inkling2_loop_text inkling2_text zaya""",
    "has no rule yet": """
        blt gemma4_assistant gemma4_unified_assistant moshi musicgen musicgen_melody prophetnet
        unlimited_ocr_text""",
}

NEED_WINDOW = {"ministral", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "cohere2", "olmo3"}
LAST_FULL = ("gemma4_text", "gemma4_unified_text", "diffusion_gemma_text")
# The values of use_bidirectional_attention that make text two-sided.
TWO_SIDED: dict[str, tuple[object, ...]] = {
    "gemma3_text": (True,),
} | dict.fromkeys(LAST_FULL, ("all",))


def amended(name: str, c: Keys, kinds: str) -> str:
    """The letters after what a family does on top of its rule or its list."""
    if name in NEED_WINDOW:  # these fail on a null window even where no layer slides
        c.number("sliding_window")
    if c["use_bidirectional_attention"] in TWO_SIDED.get(name, ()):
        raise ValueError("use_bidirectional_attention makes attention two-sided")
    if name == "jamba" and "layer_types" in c.values:
        raise ValueError("a jamba config with layer_types does not load")
    if name.startswith("qwen") and "W" in kinds and not c.switch("use_sliding_window"):
        raise ValueError("layer_types has sliding layers, but use_sliding_window is off")
    pattern = c.items("hybrid_layer_pattern") if name == "mimo_v2_flash" else []
    if pattern and "".join("W" if x else "F" for x in pattern) != kinds:
        raise ValueError("hybrid_layer_pattern differs from the layers that transformers builds")
    if name == "longcat_flash":  # two attentions a block; num_hidden_layers counts attentions
        kinds = kinds * 2 if c[DEPTH] is None else kinds[: len(kinds) // 2 * 2]
    if name == "minimax":
        kinds = kinds.replace("F", uniform(c, 1))
    if name in LAST_FULL:
        kinds = kinds[:-1] + "F"
    if "num_kv_shared_layers" in c.defaults:
        # A shared layer reads the keys of an earlier layer's input, so it adds no reach.
        own = len(kinds) - c.number("num_kv_shared_layers", 0)
        if own <= 0 or set(kinds[:own]) != set(kinds):
            raise ValueError("num_kv_shared_layers leaves a layer with none to take keys from")
        kinds = kinds[:own].ljust(len(kinds), "P")
    return kinds


def window(name: str, c: Keys, key: str) -> int:
    """The keys in a window, the token itself included, from the config's own way to count them."""
    if (name, key) == ("mimo_v2_flash", "sliding_window_size"):
        return c.number(key) + 1
    return c.number(key, 2) // 2 if key == "local_attention" else c.number(key)
