"""The config reader against autograd through small random transformers models."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModel

import blindband as bb
from blindband.read.families import FAMILIES
from blindband.tests.oracle import intervals
from blindband.tests.read.configs import CASES

N = 24
SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HEADS = {"head_dim": 8}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
QWEN_MOE = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN_MOE |= {"shared_expert_intermediate_size": 8}
LINEAR = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
LINEAR |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
PER_LAYER = {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4}
EXTRA = {
    "gpt2": {},
    "gpt_neo": {},
    "recurrent_gemma": {},
    "mixtral": EXPERTS,
    "phimoe": EXPERTS,
    "gpt_oss": EXPERTS | HEADS,
    "minimax": EXPERTS | HEADS | {"block_size": 8},
    "llama4_text": EXPERTS | HEADS | {"intermediate_size_mlp": 24},
    "qwen2_moe": QWEN_MOE,
    "qwen3_moe": QWEN_MOE,
    "qwen3_next": QWEN_MOE | LINEAR | HEADS,
    "qwen3_5_text": LINEAR | HEADS,
    "gemma3n_text": PER_LAYER | HEADS | {"laurel_rank": 4},
    "gemma4_text": PER_LAYER | HEADS | {"global_head_dim": 8},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 4, "chunk_size": 8} | HEADS,
    "bamba": MAMBA,
    "falcon_h1": MAMBA | HEADS | {"mamba_d_ssm": 32},
    "granitemoehybrid": MAMBA | EXPERTS | {"shared_intermediate_size": 8},
    "zamba2": {"n_mamba_heads": 4, "mamba_d_state": 4, "chunk_size": 8, "adapter_rank": 2},
    "nemotron_h": {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 1, "chunk_size": 8},
}


def built(keys, folder):
    """Through a file, as users load models: that is where mistral can become ministral."""
    sizes = SMALL | EXTRA.get(keys["model_type"], HEADS)
    (folder / "config.json").write_text(json.dumps(sizes | keys))
    torch.manual_seed(0)
    model = AutoModel.from_config(AutoConfig.from_pretrained(folder), attn_implementation="eager")
    for weight in model.parameters():  # some start at zero, which would hide a path
        torch.nn.init.normal_(weight, std=0.2)
    for name, weight in model.named_parameters():
        if name.endswith(("A_log", "dt_bias", "dt_proj.bias", "time_decay", "recurrent_param")):
            torch.nn.init.constant_(weight, -2.0)  # forget slowly enough for float32
    return model.eval()


def by_position(tensor):
    """(positions, everything else), from (..., positions, width)."""
    return tensor.movedim(-2, 0).flatten(1)


@pytest.mark.parametrize("keys", [keys for keys, _ in CASES], ids=lambda keys: keys["model_type"])
def test_each_layer_and_each_depth_reads_what_autograd_finds(keys, tmp_path):
    model, stack, passes = built(keys, tmp_path), bb.from_config(tmp_path), []
    (layers,) = [getattr(model, name) for name in ("layers", "h", "blocks") if hasattr(model, name)]
    assert len(layers) == len(stack)

    def enter(module, args):
        return (args[0].clone(), *args[1:])  # a node that only this layer reads

    def leave(module, args, output):
        passes.append((args[0], output[0] if isinstance(output, tuple) else output))

    for layer in layers:
        layer.register_forward_pre_hook(enter)
        layer.register_forward_hook(leave)
    embeddings = []
    model.get_input_embeddings().register_forward_hook(lambda m, a, out: embeddings.append(out))
    model(torch.randint(3, 32, (1, N)), use_cache=False)
    assert len(passes) == len(stack)

    for k, (entering, leaving) in enumerate(passes):
        for i in (N - 1, 10):
            row = by_position(leaving)[i]
            found = torch.autograd.grad(
                row @ torch.randn_like(row), [entering, embeddings[0]], retain_graph=True
            )
            alone, so_far = (intervals(by_position(g).any(1).numpy()) for g in found)
            assert alone == bb.reach([stack[k]], N, i), f"layer {k}"
            assert so_far == bb.reach(stack[: k + 1], N, i), f"depth {k + 1}"


@pytest.mark.filterwarnings("ignore:sliding_window is ignored")
@pytest.mark.parametrize("name", FAMILIES)
def test_default_depths_and_windows_are_those_of_transformers(name):
    spelled_out = AutoConfig.for_model(name)
    stack = bb.from_config({"model_type": name})
    assert len(stack) == spelled_out.num_hidden_layers
    assert stack == bb.from_config(json.loads(spelled_out.to_json_string()))
