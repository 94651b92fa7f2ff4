"""Small configs and the stacks that they mean. peers/ holds each against transformers itself."""

F, S, C = "full_attention", "sliding_attention", "chunked_attention"
ON = {"use_sliding_window": True}


def config(model_type, depth=None, w=..., **keys):
    keys |= {} if w is ... else {"sliding_window": w}
    return {"model_type": model_type, **({"num_hidden_layers": depth} if depth else {}), **keys}


CASES = [
    (config("llama", 2), "full*2"),
    (config("gpt2", n_layer=3), "full*3"),
    (config("mistral", 2), "window(4096)*2"),
    (config("mistral", 2, None), "full*2"),
    (config("mistral", 3, 6, layer_types=[F, S, S]), "full, window(6)*2"),
    (config("mixtral", 2, 6), "window(6)*2"),
    (config("phi3", 2), "full*2"),
    (config("phi3", 2, 3), "window(3)*2"),
    (config("phimoe", 2, 6), "window(6)*2"),
    (config("starcoder2", 2, 7), "window(7)*2"),
    (config("ministral3", 2, 6), "window(6)*2"),
    (config("ministral", 2, 6), "window(6)*2"),
    (config("qwen2", 3, 6, max_window_layers=1, **ON), "full, window(6)*2"),
    (config("qwen2", 2, None, max_window_layers=1, **ON), "full*2"),
    (config("qwen3", 2, 6, layer_types=[S, F], **ON), "window(6), full"),
    (config("qwen2_moe", 5, 6, max_window_layers=4, **ON), "(window(6), full)*2, full"),
    (config("qwen3_moe", 2, 6, **ON), "window(6)*2"),
    (config("gemma2", 3, 6), "window(6), full, window(6)"),
    (config("gemma3_text", 7, 6), "window(6)*5, full, window(6)"),
    (config("gemma3_text", 4, 6, sliding_window_pattern=2), "(window(6), full)*2"),
    (config("gemma3n_text", 7, 6, num_kv_shared_layers=2), "window(6)*4, full, conv(1)*2"),
    (config("gemma3n_text", 4, 6, num_kv_shared_layers=2), "window(6)*2, conv(1)*2"),
    (config("gemma4_text", 3, 6, layer_types=[F, S, S]), "full, window(6), full"),
    (config("gpt_oss", 3, 6), "window(6), full, window(6)"),
    (config("cohere2", 5, 6), "window(6)*3, full, window(6)"),
    (config("olmo3", 5, 6), "window(6)*3, full, window(6)"),
    (config("exaone4", 2, 6, sliding_window_pattern="LG", layer_types=[S, F]), "window(6), full"),
    (config("smollm3", 5, 6, **ON), "full*3, window(6), full"),
    (config("smollm3", 2, 6, no_rope_layers=[0, 1], **ON), "window(6), full"),
    (config("smollm3", 2, 6, layer_types=[F, S]), "full, window(6)"),
    (config("llama4_text", 4, attention_chunk_size=7), "chunk(7)*3, full"),
    (config("llama4_text", 2, attention_chunk_size=7, no_rope_layers=[0, 1]), "full, chunk(7)"),
    (config("llama4_text", 2, attention_chunk_size=None), "full*2"),
    (
        config(
            "gpt_neo",
            num_layers=3,
            window_size=6,
            attention_types=[[["local"], 2], [["global"], 1]],
        ),
        "window(6)*2, full",
    ),
    (config("recurrent_gemma", 4, attention_window_size=6), "ssm*2, window(6), ssm"),
    (config("recurrent_gemma", 2, 6, block_types=["attention"]), "window(6)*2"),
    (config("jamba", 3, attn_layer_period=2, attn_layer_offset=1), "ssm, full, ssm"),
    (config("mamba", 2), "ssm*2"),
    (config("falcon_mamba", 2), "ssm*2"),
    (config("mamba2", 2), "ssm*2"),
    (config("rwkv", 2), "ssm*2"),
    (config("falcon_h1", 2), "ssm*2"),
    (config("bamba", 3, attn_layer_indices=[0]), "full, ssm*2"),
    (config("zamba2", 2, layers_block_type=["mamba", "hybrid"]), "ssm*2"),
    (config("granitemoehybrid", 2, layers_block_type=["attention", "mamba"]), "full, ssm"),
    (config("nemotron_h", 9, hybrid_override_pattern="M-*"), "ssm, conv(1), full"),
    (config("qwen3_next", 4), "ssm*3, full"),
    (config("qwen3_5_text", 3, full_attention_interval=3), "ssm*2, full"),
    (config("minimax", 3, 6), "window(6), ssm, window(6)"),
    (config("lfm2", 3, full_attn_idxs=[1], conv_L_cache=4), "conv(4), full, conv(4)"),
    (config("lfm2", 2, full_attn_idxs=[]), "conv(3)*2"),
]
