"""Train tiny models to repeat, at the last position, one token planted at a random place.

Three streaming layers are topped by a fourth, by a full layer or by an SSM. No training can cross
the band; whether it crosses a path that does exist is what this measures.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1]))
import blindband as bb
from blindband.cli import plot
from blindband.core.intervals import Floats
from blindband.describe import spans_text

N, CLASSES, FILLERS, WIDTH, HEADS = 128, 8, 8, 32, 2
STEPS, BATCH, RATE, TRIALS = 400, 64, 1e-2, 64
BELOW = "window(8, sinks=4)*3"
TOPS = ("window(8, sinks=4)", "full", "ssm(0.9)", "ssm(0.99)")
ZONES = ((0, 3), (4, 50), (51, 98), (99, 127))  # sinks, far and near band, cone of four windows


class Block(nn.Module):
    """Attention under the layer's mask, or its scan as a matrix; then an MLP."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        if isinstance(layer, bb.SSM):  # with b = 1 the sum swamps the residual, and training stalls
            self.mixing = torch.tensor((1 - layer.a) * layer.mix(np.eye(N)), dtype=torch.float32)
        else:
            self.mixing = torch.tensor(layer.allows(np.arange(N)[:, None], np.arange(N)))
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        wide = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.mixing.dtype == torch.bool:
            mixed = nn.functional.scaled_dot_product_attention(q, k, v, self.mixing)
        else:
            mixed = self.mixing @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def haystacks(places: Tensor) -> tuple[Tensor, Tensor]:
    """Rows of random filler tokens, each with one needle token at its place; and the needles."""
    tokens = torch.randint(CLASSES, CLASSES + FILLERS, (len(places), N))
    needles = torch.randint(CLASSES, (len(places),))
    tokens[torch.arange(len(places)), places] = needles
    return tokens, needles


def trained(top: str, seed: int, steps: int = STEPS) -> nn.Module:
    torch.manual_seed(seed)
    blocks = map(Block, bb.parse(f"{BELOW}, {top}"))
    head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CLASSES)
    model = nn.Sequential(nn.Embedding(CLASSES + FILLERS, WIDTH), *blocks, *head)
    optimiser = torch.optim.AdamW(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, RATE, total_steps=steps)
    for _ in range(steps):
        tokens, needles = haystacks(torch.randint(N, (BATCH,)))
        optimiser.zero_grad()
        loss: Any = nn.functional.cross_entropy(model(tokens)[:, -1], needles)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
    return model


@torch.no_grad()
def accuracy(model: nn.Module, trials: int = TRIALS) -> Floats:
    """By the needle's position, on fresh haystacks."""
    batches = (haystacks(torch.arange(N)) for _ in range(trials))
    right = [(model(tokens)[:, -1].argmax(1) == needles).numpy() for tokens, needles in batches]
    return np.asarray(np.mean(right, axis=0))


def experiment(seeds: int = 3, steps: int = STEPS) -> dict[str, Any]:
    print(f"{BELOW} and a top layer, n = {N}. Chance is {1 / CLASSES}.")
    print(f"Accuracy by the needle's position, least to most of {seeds} seeds:")
    print(f"{'top layer':20}{'exact support':18}", *(f"{list(zone)!s:14}" for zone in ZONES))
    tops = {}
    for top in TOPS:
        found = np.array([accuracy(trained(top, seed, steps)) for seed in range(seeds)])
        zones = np.array([found[:, lo : hi + 1].mean(axis=1) for lo, hi in ZONES])
        support = bb.reach(bb.parse(f"{BELOW}, {top}"), N)
        ranges = (f"{f'{zone.min():.2f} to {zone.max():.2f}':14}" for zone in zones)
        print(f"{top:20}{spans_text(np.array(support)):18}", *ranges, flush=True)
        tops[top] = {"support": support, "accuracy": found.mean(axis=0), "zonesBySeed": zones}
    return {
        "model": f"{BELOW} and a top layer",
        "method": "Each model has four layers. The first three have a window of 8 and 4 sinks, and"
        f" the models differ only in the fourth. A token has {WIDTH} features, attention has"
        f" {HEADS} heads, and there is no position encoding. An SSM scales down each token that it"
        " adds to its sum, by 0.1 for a decay of 0.9 and by 0.01 for 0.99, so that the sum stays"
        f" small. Each model was trained with AdamW for {steps} steps of {BATCH} sequences, and"
        f" then tested on {TRIALS} new sequences for each position of the needle. The chart shows"
        f" the mean over {seeds} such runs.",
        "seeds": list(range(seeds)),
        "context": N,
        "chance": 1 / CLASSES,
        "zones": ZONES,
        "tops": tops,
    }


def draw(result: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    axes = figure.subplots()
    (_, sink), (edge, _) = result["tops"][TOPS[0]]["support"]
    axes.axvspan(sink + 0.5, edge - 0.5, color="0.92", label="blind to four windows")
    axes.axhline(result["chance"], color="0.4", ls=":", label="chance")
    pens = (("#0b6fb8", "-"), ("#08805c", "-"), ("#cc3358", "--"), ("#cc3358", "-"))  # the page's
    for (top, found), (colour, dash) in zip(result["tops"].items(), pens, strict=True):
        width = 5 if top == "full" else 1.5  # so that it shows under another curve
        axes.plot(found["accuracy"], color=colour, ls=dash, lw=width, label=f"+ {top}")
    axes.set(xlabel="position of the needle", ylabel="accuracy", xlim=(-1, N), ylim=(0, 1.03))
    axes.set_title(f"Trained {BELOW} and one top layer, mean of {len(result['seeds'])} seeds")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=130)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="models for each top layer (3)")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"of training ({STEPS})")
    parser.add_argument(
        "--plot", type=plot.picture_path, metavar="FILE", help="draw accuracy by position"
    )
    args = parser.parse_args(argv)
    if args.seeds < 1 or args.steps < 10:
        parser.error("use 1 or more --seeds, and 10 or more --steps")
    result = experiment(args.seeds, args.steps)
    if args.plot:
        draw(result, args.plot)


if __name__ == "__main__":
    main()
