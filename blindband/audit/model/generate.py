"""The model as users run it: the logits of each step of `generate`, and of one pass.

Nothing here is hooked or fed, so the model makes its own masks, positions and cache.
"""

import sys
import warnings
from typing import Any

import numpy as np

from ...core.arrays import host
from ...core.intervals import Floats, Ints
from ..schedules import CallFailed, one_line


def generated_and_one_pass(
    model: Any, tokens: Ints, prompt: int, device: Any, cache: str | None
) -> tuple[Floats, Floats]:
    """The logits after a prompt of that length, (steps, vocabulary), by both routes.

    Left to itself a model may stop, or repeat one token and so hide a fault of its cache. So each
    step has one token to choose from.
    """
    torch = sys.modules["torch"]
    ids = torch.tensor(tokens[None, :prompt], device=device)
    attributes = dict(vars(model))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the model's own settings for sampling
            out = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=len(tokens) - prompt,
                prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[len(so_far)])],
                do_sample=False,
                num_beams=1,
                num_return_sequences=1,
                use_cache=True,
                cache_implementation=cache,
                disable_compile=True,
                output_logits=True,
                return_dict_in_generate=True,
            )
        whole = model(input_ids=out.sequences[:, :-1], use_cache=False, return_dict=True).logits
    except Exception as error:
        raise CallFailed(f"generate raised {one_line(error)}") from error
    finally:  # generate keeps a static cache, or its length, on the model
        vars(model).clear()
        vars(model).update(attributes)
    steps, once = host(torch.cat(out.logits)), host(whole[0, prompt - 1 :])
    barred = np.isneginf(steps) & np.isneginf(once)  # tokens that the model never gives
    return np.where(barred, 0.0, steps), np.where(barred, 0.0, once)
