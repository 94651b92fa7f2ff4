"""A tiny random model of any type in transformers: its widths shrunk, and nothing else touched."""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

Keys = dict[str, Any]
MAX_PARAMETERS = 30_000_000
SIZES = {  # the first pattern that a key matches gives its size
    r"(un(padded)?_|decoder_|pronunciation_|shape_)?vocab_size(_per_layer_input)?|n_words": 64,
    r"hidden_size|d_model|n_embd|emb_dim|(input_|output_)?embedding_(size|dim)|lru_width": 32,
    r"word_embed_proj_dim|attention_hidden_size|mamba_d_ssm|(shape|pronunciation)_embed_dim": 32,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim).*|d_inner|dff|dim_ff|feed_forward_size": 24,
    r"mamba_(n|num)_heads|n_mamba_heads": 4,
    r"(?!mamba_d_).*(n_heads?|num_.*heads|attention_heads)|num_query_groups": 2,
    r"qk_(nope|rope)_head_dim|rotary_dim|.*_rank|.*state_size|mamba_d_state|.*per_layer_input": 8,
    r".*head_?dim|d_head|dim_head|kv_channels|attention_head_size|mamba_d_head": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk": 2,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"(mamba_)?chunk_size|block_size": 8,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
EXTRA: dict[str, Keys] = {  # sizes that depend on one another, or have no default
    "codegen": {"n_head": 4, "rotary_dim": 4},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 32, "moe_num_experts": 2},
    },
    "falcon_h1": {"mamba_d_head": 8},
    "ministral": {"head_dim": 16},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "dots1": {"n_shared_experts": 1},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "qwen2_vl_text": MROPE,
    "qwen2_5_vl_text": MROPE,
    "xmod": {"default_language": "en_XX"},
    "gpt_neo": {"num_heads": 2},
    "mamba2": {"num_heads": 4},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32},
}


def defaults(model_type: str) -> Keys:
    return dict(transformers.AutoConfig.for_model(model_type).to_dict())


def shrunk(default: Keys) -> Keys:
    """Only the keys that set a width, made small. Nested configs are shrunk in turn."""
    keys = {"model_type": default["model_type"]} if default.get("model_type") else {}
    for key, value in default.items():
        size = next((size for name, size in SIZES.items() if re.fullmatch(name, key)), None)
        if isinstance(value, dict) and key.endswith("_config") and "model_type" in value:
            keys[key] = shrunk(value)
        elif size and (
            type(value) is int or re.search("_experts|key_value_heads|^intermediate", key)
        ):
            keys[key] = size
    if "qk_rope_head_dim" in default:  # latent attention derives these
        keys = {key: x for key, x in keys.items() if key not in ("head_dim", "qk_head_dim")}
    return keys | EXTRA.get(default.get("model_type", ""), {})


def config(keys: Keys) -> Any:
    """Through a file, as users load models: that is where mistral can become ministral."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(keys))
        return transformers.AutoConfig.from_pretrained(folder)


def built(keys: Keys, seed: int = 0, head: bool = True, attention: str | None = "eager") -> Any:
    """With transformers' own initial weights."""
    head &= type(config(keys)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if head else transformers.AutoModel
    with torch.device("meta"):
        size = auto.from_config(config(keys), attn_implementation=attention).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(seed)
    return auto.from_config(config(keys), attn_implementation=attention, dtype=torch.float32)


def stirred(model: Any) -> Any:
    """Some weights start at zero, which would hide a path, and some states forget too quickly."""
    for name, weight in model.named_parameters():
        slow = re.search(r"(A_log|dt_bias|dt_proj.bias|time_decay|recurrent_param)$", name)
        if "sqk" in name:  # Dory's softmax is otherwise so sharp that it underflows
            weight.data *= 0.2
        else:
            torch.nn.init.normal_(weight, -2.0 if slow else 0.0, 0.01 if slow else 0.2)
    return model.eval()


def small(model_type: str, **keys: Any) -> Keys:
    return shrunk(defaults(model_type)) | keys
