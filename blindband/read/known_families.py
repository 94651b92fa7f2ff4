"""What each model family's layers read, as of transformers 5.27. peers/sweep.py measures it.

A row holds all that is particular to its family. family_fields.py explains the fields.
"""

from dataclasses import replace

from . import rules
from .family_fields import CACHE_SIZE_KEYS, DEPTH, Family
from .rules import CHUNK, CONV, FULL, POINTWISE, RECURRENT, WINDOW, full_every, full_if, repeat


def plain(depths: str, *depth_keys: str, **causal_only_if: object) -> dict[str, Family]:
    """Families with full attention in every layer, as `name:default depth`."""
    row = Family(depth=None, depth_keys=depth_keys or (DEPTH,), causal_only_if=causal_only_if)
    pairs = (word.split(":") for word in depths.split())
    return {name: replace(row, depth=int(depth)) for name, depth in pairs}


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
        bart:12 blenderbot:24 blenderbot-small:8 marian:12 mbart:12 mvp:12 pegasus:12
        plbart:6 whisper:4
    """,
        "decoder_layers",
        is_encoder_decoder=False,
    ),
    "bigbird_pegasus": Family(
        depth=16,
        depth_keys=("decoder_layers",),
        causal_only_if={"is_encoder_decoder": False},
        defaults={"attention_type": None},  # which is the encoder's alone
    ),
}

FULL_OR_WINDOW = (FULL, WINDOW)
FULL_OR_RECURRENT = (FULL, RECURRENT)
PATTERN = "sliding_window_pattern"
BIDIRECTIONAL = "use_bidirectional_attention"

# Rows that several families start from
QWEN = Family(
    depth=32, rule=rules.switched(rules.below_max_window_layers), list_allows=FULL_OR_WINDOW,
    window=4096, defaults={"max_window_layers": 28}, needs_switch=True,
)  # fmt: skip
QWEN_VL = replace(QWEN, depth=80, defaults={"max_window_layers": 80})
QWEN_NEXT = Family(
    depth=48, rule=full_every("full_attention_interval", others=RECURRENT),
    list_allows=FULL_OR_RECURRENT, defaults={"full_attention_interval": 4},
)  # fmt: skip
GEMMA4 = Family(
    depth=30, rule=full_every(6), list_allows=FULL_OR_WINDOW, window=512,
    amend=rules.last_is_full, shared_layers=0, two_sided_if={BIDIRECTIONAL: "all"},
)  # fmt: skip
EXAONE4 = Family(
    depth=32, rule=full_every(PATTERN), list_allows=FULL_OR_WINDOW, window=4096,
    defaults={PATTERN: 4},
)  # fmt: skip
ZAMBA = Family(
    depth=76, rule=rules.all_recurrent, list_allows=(RECURRENT,),
    list_keys=("layer_types", "layers_block_type"), hybrid=rules.zamba_hybrids,
    defaults={"attn_layer_period": 6, "attn_layer_offset": 4},
)  # fmt: skip
ONE_WINDOW = Family(depth=32, rule=rules.all_windows_if_set, cache_obeys=CACHE_SIZE_KEYS)
FIRST_OF_FOUR = repeat(FULL, WINDOW, WINDOW, WINDOW)

FAMILIES = ALL_FULL | {
    # Full attention, with a twist
    "longcat_flash": Family(
        depth=28, depth_keys=(DEPTH, "num_layers"), amend=rules.two_attentions_a_block,
    ),
    "mllama_text_model": Family(depth=40, rule=rules.mllama, cache_obeys=CACHE_SIZE_KEYS),

    # One window in every layer, if the file sets one
    "mistral": replace(ONE_WINDOW, window=4096, with_list_loads_as="ministral"),
    "ministral3": replace(ONE_WINDOW, depth=34),
    "mixtral": ONE_WINDOW,
    "phi3": ONE_WINDOW,
    "phi4_multimodal": ONE_WINDOW,
    "phimoe": ONE_WINDOW,
    "starcoder2": replace(ONE_WINDOW, depth=30),

    # Windows behind use_sliding_window
    "qwen2": QWEN,
    "qwen3": QWEN,
    "qwen2_moe": replace(QWEN, depth=24, rule=rules.switched(rules.odd_or_from_max_window_layers)),
    "qwen3_moe": Family(
        depth=24, rule=rules.switched(lambda c, depth: ()), window=4096,
        cache_obeys=("attention_chunk_size",),
    ),
    "qwen2_vl_text": replace(QWEN_VL, flat_outer_type="qwen2_vl"),
    "qwen2_5_vl_text": replace(QWEN_VL, flat_outer_type="qwen2_5_vl"),
    "smollm3": Family(
        depth=36, rule=rules.switched(rules.with_rope), list_allows=FULL_OR_WINDOW,
        defaults={"no_rope_layer_interval": 4},
    ),

    # Windows or chunks among full layers
    "afmoe": Family(
        depth=32, rule=full_every("global_attn_every_n_layers"), list_allows=FULL_OR_WINDOW,
        window=1024, defaults={"global_attn_every_n_layers": 4},
    ),
    "beam": Family(
        depth=52, rule=full_if(lambda i, depth: i % 6 == 5 or i == depth - 1),
        list_allows=FULL_OR_WINDOW, window=512,
    ),
    "cohere2": replace(EXAONE4, depth=40),
    "cohere2_moe": Family(
        depth=40, rule=rules.cohere2_moe, list_allows=FULL_OR_WINDOW, window=4096,
        defaults={PATTERN: 4, f"prefix_dense_{PATTERN}": 1, "first_k_dense_replace": 0},
    ),
    "cwm": Family(depth=64, rule=FIRST_OF_FOUR, list_allows=FULL_OR_WINDOW, window=8192),
    "diffusion_gemma_text": replace(
        GEMMA4, shared_layers=None,
        note="this is the pass over the prompt; the canvas being denoised is two-sided",
    ),
    "dory": Family(
        depth=36, rule=rules.dory, window=1024,
        defaults={"n_input_layers": 8, "n_output_layers": 8, "n_recurrent_loops": 2},
    ),
    "dots1": Family(
        depth=62, rule=rules.dots1, list_allows=FULL_OR_WINDOW, window=4096,
        defaults={"max_window_layers": 62},
    ),
    "ergo": Family(
        depth=64, rule=full_every("global_attention_every_n_layers"), list_allows=FULL_OR_WINDOW,
        window=512, window_keys=("local_attention_window", "sliding_window"),
        defaults={"global_attention_every_n_layers": 4},
    ),
    "exaone4": EXAONE4,
    "exaone_moe": EXAONE4,
    "flint": Family(
        depth=49, rule=full_if(lambda i, depth: i in (0, depth - 1) or i % 4 == 1),
        list_allows=FULL_OR_WINDOW, window=513,
    ),
    "gemma2": Family(
        depth=26, rule=full_every(2), list_allows=FULL_OR_WINDOW, window=4096,
        note_if={BIDIRECTIONAL: f"{BIDIRECTIONAL} is ignored, as it is under eager attention"},
    ),
    "gemma3_text": Family(
        depth=26, rule=full_every(PATTERN), list_allows=FULL_OR_WINDOW, window=4096,
        defaults={PATTERN: 6}, two_sided_if={BIDIRECTIONAL: True},
    ),
    "gemma3n_text": Family(
        depth=35, rule=full_every(5), list_allows=FULL_OR_WINDOW, window=512, shared_layers=15,
    ),
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": replace(GEMMA4, window=1024),
    "gpt_neo": Family(
        depth=24, depth_keys=(DEPTH, "num_layers"), list_allows=FULL_OR_WINDOW,
        list_keys=("attention_layers",), short_list=rules.gpt_neo_list,
        window=256, window_keys=("window_size",), cache_obeys=CACHE_SIZE_KEYS,
        defaults={"attention_types": None},
    ),
    "gpt_oss": Family(  # its sinks are logits, not tokens
        depth=36, rule=full_every(2), list_allows=FULL_OR_WINDOW, window=128,
    ),
    "granite_swa": Family(depth=24, rule=FIRST_OF_FOUR, list_allows=FULL_OR_WINDOW, window=128),
    "granitemoe_swa": Family(depth=32, rule=FIRST_OF_FOUR, list_allows=FULL_OR_WINDOW, window=128),
    "kolibri1": Family(depth=50, rule=full_every(5), list_allows=FULL_OR_WINDOW, window=513),
    "laguna": Family(depth=40, list_allows=FULL_OR_WINDOW, window=512),
    "llama4_text": Family(
        depth=48, rule=rules.llama4, list_allows=(FULL, CHUNK),
        defaults={"attention_chunk_size": 8192, "no_rope_layer_interval": 4},
    ),
    "mellum": Family(depth=28, list_allows=FULL_OR_WINDOW, window=1024),
    "mimo_v2_flash": Family(
        depth=48, rule=full_if(lambda i, depth: i == 0 or i % 6 == 5), list_allows=FULL_OR_WINDOW,
        amend=rules.must_match_hybrid_pattern,
        window=129, window_keys=("sliding_window_size", "sliding_window"),
        window_from={"sliding_window_size": lambda earlier_keys: earlier_keys + 1},
        null_is_absent=("sliding_window_size",),
    ),
    "ministral": Family(depth=32, rule=repeat(WINDOW), list_allows=FULL_OR_WINDOW, window=4096),
    "modernbert-decoder": Family(
        depth=22, rule=rules.modernbert, list_allows=FULL_OR_WINDOW,
        window=128, window_keys=("sliding_window", "local_attention"),
        window_from={"local_attention": lambda both_sides: both_sides // 2},
        defaults={"global_attn_every_n_layers": 3},
    ),
    "olmo3": Family(depth=32, rule=full_every(4), list_allows=FULL_OR_WINDOW, window=4096),
    "vaultgemma": Family(depth=26, rule=full_every(2), list_allows=FULL_OR_WINDOW, window=4096),

    # Recurrent in every layer
    "falcon_h1": Family(depth=32, rule=rules.all_recurrent, hybrid=lambda c, depth: range(depth)),
    "falcon_mamba": Family(depth=32, rule=rules.all_recurrent),
    "mamba": Family(depth=32, rule=rules.all_recurrent),
    "mamba2": Family(depth=64, rule=rules.all_recurrent),
    "rwkv": Family(depth=32, rule=rules.all_recurrent),
    "xlstm": Family(
        depth=32, depth_keys=("num_blocks", DEPTH), null_is_absent=("num_blocks",),
        rule=rules.all_recurrent,
    ),
    "zamba": ZAMBA,
    "zamba2": replace(ZAMBA, depth=54, hybrid=rules.zamba2_hybrids),

    # Recurrences or convolutions among attention layers
    "bailing_hybrid": Family(
        depth=42, rule=full_every("layer_group_size", others=RECURRENT),
        list_allows=FULL_OR_RECURRENT, defaults={"layer_group_size": 6},
    ),
    "bamba": Family(depth=32, rule=rules.bamba),
    "granitemoehybrid": Family(
        depth=32, rule=rules.all_recurrent, list_allows=FULL_OR_RECURRENT,
        list_keys=("layers_block_type", "layer_types"),
    ),
    "jamba": Family(
        depth=32, rule=rules.jamba, defaults={"attn_layer_period": 8, "attn_layer_offset": 4},
    ),
    "kimi_linear": Family(depth=27, rule=rules.kimi, list_allows=FULL_OR_RECURRENT),
    "lara_mini": Family(
        depth=34, rule=repeat(RECURRENT, WINDOW, RECURRENT, FULL, WINDOW),
        list_allows=(FULL, WINDOW, RECURRENT), window=512,
    ),
    "lfm2": Family(
        depth=32, rule=rules.lfm2, list_allows=(FULL, CONV),
        defaults={"conv_L_cache": 3, "full_attn_idxs": None},
    ),
    "lfm2_moe": Family(depth=32, rule=None, list_allows=(FULL, CONV), defaults={"conv_L_cache": 3}),
    "lfm3": Family(
        depth=24, rule=repeat(CONV, WINDOW, CONV, FULL, first=(CONV, CONV, FULL)),
        list_allows=(FULL, WINDOW, CONV), window=256, defaults={"conv_L_cache": 7},
    ),
    "minimax": Family(
        depth=32, rule=repeat(FULL, RECURRENT), list_allows=FULL_OR_RECURRENT,
        amend=rules.attention_slides_if_set,
    ),
    "nemotron_h": Family(
        depth=None, list_allows=(FULL, RECURRENT, POINTWISE),
        list_keys=("layer_types", "layers_block_type"), short_list=rules.nemotron_list,
        defaults={"hybrid_override_pattern": "ME*-"},
    ),
    "olmo_hybrid": Family(
        depth=32, rule=full_if(lambda i, depth: i % 4 == min(3, depth - 1), others=RECURRENT),
        list_allows=FULL_OR_RECURRENT,
    ),
    "qwen3_next": QWEN_NEXT,
    "qwen3_5_text": replace(QWEN_NEXT, depth=32),
    "qwen3_5_moe_text": replace(QWEN_NEXT, depth=40),
    "recurrent_gemma": Family(
        depth=26, rule=rules.griffin,
        window=2048, window_keys=("sliding_window", "attention_window_size"),
        defaults={"block_types": ["recurrent", "recurrent", "attention"]},
    ),
}  # fmt: skip

# Families whose classes do not begin with their own name
CLASS_PREFIXES = {
    "gpt-sw3": "GPT2", "hunyuan_v1_dense": "HunYuanDenseV1", "hunyuan_v1_moe": "HunYuanMoEV1",
    "exaone": "Llama", "internlm3": "Llama", "iquestcoder": "Llama", "param2moe": "Glm4Moe",
    "sarvam_mla": "DeepseekV3", "sarvam_moe": "Glm4Moe",
}  # fmt: skip

# Types in transformers that are not all-full by default. Only their layer_types can be read.
NEED_LIST = """
    aya_vision cohere2_vision cohere_compass_text exaone4_5 idefics2 jev lfm2_vl lfm3_vl minicpm_ocr
    minicpmv4_6 minicpmv4_7 minimax_m3_vl_text mistral3 muse_glimmer_text muse_spark_text
    nemo_speechlm nemotron_h_omni qwen2_5_omni_text shieldgemma2 step3p5 voxtral_realtime_text
""".split()
TWO_SIDED = """
    cpmant embedding_gemma2_text florence2 hrm_text modernbert paligemma t5gemma2_text ultrabert
    xlnet
""".split()
_REFUSED = {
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
REFUSED = {name: why for why, names in _REFUSED.items() for name in names.split()}
