"""A pretrained transformers model, run under masks of our choosing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import blindband as bb
from blindband.core.intervals import Bools, Ints


def load(name: str) -> tuple[Any, Any]:
    """The model, in float32 and ready to run, and its tokenizer."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(name)


def outputs(
    model: Any,
    embeddings: torch.Tensor,
    stack: Sequence[Any] | None,
    at: Ints | None = None,
    also: Bools | bool = True,
    **options: Any,
) -> Any:
    """With attention in layer k held to the mask of stack[k]; with no stack, to the model's own.

    `at` gives the tokens' positions, and `also` is a further mask for every layer.
    """
    if stack is None:
        return model(inputs_embeds=embeddings, use_cache=False, **options)
    if bb.from_config(model.config.to_dict()) != [bb.Full()] * len(stack):
        raise ValueError("a mask is imposed only on full attention in every layer; try --own")
    at, masked = np.arange(embeddings.shape[1]) if at is None else at, []
    masks = {x: torch.tensor(x.allows(at[:, None], at) & also)[None, None] for x in set(stack)}

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **rest: Any) -> Any:
        masked.append(module.layer_idx)
        return sdpa_attention_forward(module, q, k, v, masks[stack[module.layer_idx]], **rest)

    transformers.AttentionInterface.register("masked", attend)
    before = model.config._attn_implementation
    model.set_attn_implementation("masked")
    try:
        positions = torch.tensor(at)[None]
        out = model(inputs_embeds=embeddings, position_ids=positions, use_cache=False, **options)
    finally:
        model.set_attn_implementation(before)
    if masked != list(range(len(stack))):
        raise ValueError("this model does not take its attention from transformers' interface")
    return out
