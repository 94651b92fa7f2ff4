"""The blind band in a trained model, and what sinks do buy: stability, not reach."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

sys.path.insert(0, str(Path(__file__).parents[1]))
import blindband as bb
from blindband.core.intervals import gaps, holds
from blindband.core.layers import TINY
from blindband.core.measure import judged
from blindband.read.text import intervals

Stack = Sequence[bb.Window | bb.Full]


def logits(model: Any, embeddings: torch.Tensor, stack: Stack) -> torch.Tensor:
    """The model's logits, with attention in layer k held to the mask of stack[k]."""
    at, masked = np.arange(embeddings.shape[1]), []

    def attend(module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
        masked.append(module.layer_idx)
        mask = torch.tensor(stack[module.layer_idx].allows(at[:, None], at))[None, None]
        return sdpa_attention_forward(module, q, k, v, mask, **options)

    transformers.AttentionInterface.register("masked", attend)
    model.set_attn_implementation("masked")
    output: torch.Tensor = model(inputs_embeds=embeddings, use_cache=False).logits[0]
    if masked != list(range(len(stack))):
        raise ValueError("this model does not take its attention from transformers' interface")
    return output


def experiment(args: argparse.Namespace) -> bool:
    n, window = args.context, bb.Window(args.window, args.sinks)
    text = args.text.read_text(encoding="utf-8-sig")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    full = [bb.Full()] * len(own := bb.from_config(model.config.to_dict()))
    if own != full:
        raise ValueError(f"{args.model} does not have full attention in every layer")
    stack, tokenizer = [window] * len(full), transformers.AutoTokenizer.from_pretrained(args.model)
    ids, embed = torch.tensor([tokenizer.encode(text)[:n]]), model.get_input_embeddings()
    if n > (most := min(ids.shape[1], getattr(model.config, "max_position_embeddings", n))):
        raise ValueError(f"the text and the model allow a --context of {most} at most")
    predicted = np.array(bb.reach(stack, n))
    if not len(band := gaps(predicted, n - 1)):
        raise ValueError("nothing is blind at this context: use a smaller --window")
    print(f"{args.model}: {len(stack)} layers, {n} tokens, window {window.w}, {window.sinks} sinks")

    model.eval().requires_grad_(False)
    x = embed(ids).requires_grad_()
    top = logits(model, x, stack)[-1].max() * 2.0**80  # scaled up, away from float32's floor
    norms = torch.autograd.grad(top, x)[0][0].double().norm(dim=1).numpy()
    found = judged(norms * (TINY / 2.0**-126), stack, predicted, n - 1)  # its floor, on float64's
    print(f"support: {intervals(predicted)} predicted, {intervals(found.support)} by the gradient")
    if len(found.underflow):
        print(f"underflow: {intervals(found.underflow)} is too faint for float32, not blind")
    agree = not len(found.disputed)

    x, in_band = x.detach(), torch.tensor(holds(band, np.arange(n)))
    other = embed(torch.where(in_band, (ids + 1) % len(embed.weight), ids))
    stacks: dict[str, Stack] = {"as it is": stack, "top layer global": [*stack[:-1], bb.Full()]}
    for name, layers in stacks.items():
        move = (logits(model, x, layers)[-1] - logits(model, other, layers)[-1]).abs().max()
        outcome = f"move by up to {move:.2g}" if move else "are bit-identical"
        print(f"tokens {intervals(band)} replaced, {name}: the last logits {outcome}")
        agree &= bool(move == 0) == (layers is stack)

    sinks, keys = window.sinks, window.sinks + args.recent
    stacks = {
        "full attention": full,
        f"{sinks} sinks + window {args.recent}": [bb.Window(args.recent, sinks)] * len(stack),
        f"window {keys}, no sinks": [bb.Window(keys)] * len(stack),
    }
    for name, layers in stacks.items():
        loss = torch.nn.functional.cross_entropy(logits(model, x, layers)[:-1], ids[0, 1:])
        print(f"perplexity, {name}: {loss.exp():,.1f}")
    return agree


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="distilbert/distilgpt2", help="a name or a folder")
    add("--text", type=Path, default=Path(__file__).with_name("prose.txt"), help="a UTF-8 file")
    add("--context", type=int, default=256, help="tokens to use (256)")
    add("--window", type=int, default=8, help="for the support (8)")
    add("--sinks", type=int, default=4, help="(4)")
    add("--recent", type=int, default=32, help="the window for perplexity (32)")
    try:
        return 0 if experiment(parser.parse_args(argv)) else 1
    except (ValueError, OSError) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
