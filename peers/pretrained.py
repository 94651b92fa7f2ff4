"""The blind band in a trained model, and how much of its reach it really uses."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))
import blindband as bb
from blindband.cli import flags, plot
from blindband.core.exact import support
from blindband.core.intervals import complement, holds
from blindband.core.layers import TINY, Causal
from blindband.core.lifetime import replay
from blindband.core.limits import whole_number
from blindband.core.measure import Measured, distance_99, verdict
from blindband.core.stacks import sinks
from blindband.describe import spans_text, stack_text
from peers.masked import load, outputs

PROSE = Path(__file__).with_name("prose.txt")
SCALE = 2.0**80  # keeps the gradient away from float32's floor
FLOOR = TINY / 2.0**-126  # puts float32's floor on float64's


def gradient(model: Any, x: torch.Tensor, stack: list[Causal], own: bool = False) -> Measured:
    """The norm of the last position's top logit's gradient, by each input embedding."""
    x = x.detach().requires_grad_()
    out = outputs(model, x, None if own else stack, output_hidden_states=True)
    between = out.hidden_states[1:-1]
    grads = torch.autograd.grad(out.logits[0, -1].max() * SCALE, [*reversed(between), x])
    levels = [g[0].double().norm(dim=1).numpy() for g in grads]
    # How fast a trained state forgets is not known, so any zero behind one may be underflow.
    steep = [bb.SSM(1e-300) if isinstance(layer, bb.SSM) else layer for layer in stack]
    found = verdict((level * FLOOR for level in levels), steep, n := x.shape[1], n - 1)
    return Measured(levels[-1] / SCALE, found.support, found.underflow, found.disputed)


def distances(found: Measured, stack: list[Causal]) -> tuple[int, int]:
    """How far back 99% of the influence lies, and how far back any can. Sinks are left out."""
    n, kept = len(found.values), sinks(stack)
    return distance_99(found.values, kept), replay(support(stack, n, n - 1), kept, n - 1) - 1


def experiment(args: argparse.Namespace) -> bool:
    n, window = whole_number("--context", args.context, 2), bb.Window(args.window, args.sinks)
    text = Path(args.text).read_text(encoding="utf-8-sig")
    model, tokenizer = load(args.model)
    stack = bb.from_config(model.config.to_dict())
    stack = stack if args.own else [window] * len(stack)
    ids, embed = torch.tensor([tokenizer.encode(text)[:n]]), model.get_input_embeddings()
    if n > (most := min(ids.shape[1], getattr(model.config, "max_position_embeddings", n))):
        raise ValueError(f"the text and the model allow a --context of {most} at most")

    predicted, found = support(stack, n, n - 1), gradient(model, x := embed(ids), stack, args.own)
    within, bound = distances(found, stack)
    print(f"{args.model}: {stack_text(stack)}, {n} tokens")
    print(
        f"support: {spans_text(predicted)} predicted, {spans_text(found.support)} by the gradient"
    )
    if len(found.underflow):
        print(f"underflow: {spans_text(found.underflow)} is too faint for float32, not blind")
    where = ", leaving out the sinks," if sinks(stack) else ""
    print(f"99% of the influence{where} is within {within} back; the limit is {bound}")
    if args.plot:
        title = f"{args.model}, {stack_text(stack)}"
        plot.save_picture(args.plot, title, {"trained": (predicted, found)}, n - 1, sinks(stack))
    agree = not len(found.disputed)

    if len(band := complement(predicted, n - 1)):
        in_band = torch.tensor(holds(band, np.arange(n)))
        other = embed(torch.where(in_band, (ids + 1) % len(embed.weight), ids))
        stacks = {"as it is": stack, "top layer global": [*stack[:-1], bb.Full()]}
        for name, layers in ({"as it is": None} if args.own else stacks).items():
            before, after = (outputs(model, y, layers).logits[0, -1] for y in (x, other))
            move = (after - before).abs().max()
            outcome = f"move by up to {move:.2g}" if move else "are bit-identical"
            print(f"tokens {spans_text(band)} replaced, {name}: the last logits {outcome}")
            agree &= bool(move == 0) == (name == "as it is")
    if not args.own:
        keys = window.sinks + args.recent
        for layer in (bb.Full(), bb.Window(args.recent, window.sinks), bb.Window(keys)):
            logits = outputs(model, x, [layer] * len(stack)).logits[0, :-1]
            loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:])
            print(f"perplexity, {stack_text([layer])}: {loss.exp():,.1f}")
    return agree


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="distilbert/distilgpt2", help="a name or a folder")
    add("--text", type=os.path.expanduser, default=PROSE, help="a UTF-8 file")
    add("--context", type=flags.number, default=256, help="tokens to use (256)")
    add("--window", type=flags.number, default=8, help="imposed on every layer (8)")
    add("--sinks", type=flags.number, default=4, help="(4)")
    add("--own", action="store_true", help="impose no mask: measure the model's own attention")
    add("--recent", type=flags.number, default=32, help="the window for perplexity (32)")
    add("--plot", type=plot.picture_path, metavar="FILE", help="draw the influence by position")
    try:
        return 0 if experiment(parser.parse_args(argv)) else 1
    except (ValueError, OSError) as error:
        print("error:", " ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
