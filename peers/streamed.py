"""Two measurements on a pretrained model: loss as tokens are streamed, and retrieval by place."""

import platform
import re
from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import blindband as bb
from blindband.core.intervals import Floats
from blindband.describe import stack_text
from peers.masked import load, outputs

SINKS, PLACES = 4, 9
BIN = 32  # tokens. It divides every size of cache, so a cache fills up at the edge of a bin.
STREAMING = bb.Window(32, SINKS)
# With no cue, a model this small expects a new pair, and scores near zero everywhere.
LINE, CUE = "The code for {} is {}.\n", "\nAs listed above:\n"


def loss(
    name: str, n: int = 2048, passages: int = 6, sizes: Sequence[int] = (32, 128, 512)
) -> dict[str, Any]:
    """With and without sinks, a cache holds the same number of keys."""
    model, tokenizer = load(name)
    longest = sorted(sorted(topics), key=lambda topic: -len(topics[topic]))
    texts = list(dict.fromkeys(" ".join(topics[topic].split()) for topic in longest))[:passages]
    rows = torch.tensor([tokenizer.encode(text[: 8 * n])[: n + 1] for text in texts])

    def curve(layer: bb.Window | bb.Full) -> Floats:
        print(f"loss, {stack_text([layer])}", flush=True)
        losses = []
        for ids in rows:
            x = model.get_input_embeddings()(ids[None, :-1])
            logits = outputs(model, x, [layer] * model.config.num_hidden_layers).logits[0]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
        return torch.stack(losses).double().view(passages, -1, BIN).mean((0, 2)).numpy()

    return {
        "model": name,
        "method": f"The model is {name}, in float32. It read the first {n:,} tokens of each of the"
        f" {passages} longest topics in Python {platform.python_version()}'s built-in help. The"
        f" loss is the mean over those texts, in steps of {BIN} tokens. To stream, every layer was"
        " masked to the sinks and the window, and each token kept its true position.",
        "seeds": [],
        "tokens": list(range(BIN, n + 1, BIN)),
        "full": curve(bb.Full()),
        "sinks": {size: curve(bb.Window(size - SINKS, SINKS)) for size in sizes},
        "window": {size: curve(bb.Window(size)) for size in sizes},
    }


def wilson(share: Floats, trials: int, z: float = 1.96) -> tuple[Floats, Floats]:
    """The 95% score interval of a share of successes."""
    half = z * np.sqrt(share * (1 - share) / trials + (z / 2 / trials) ** 2)
    middle, scale = share + z * z / 2 / trials, 1 + z * z / trials
    return (middle - half) / scale, (middle + half) / scale


def _trial(model: Any, tokenizer: Any, words: list[str], pairs: int, seed: int) -> dict[str, Any]:
    """One list, and a question about each place in it. No question can see another."""
    rng = np.random.default_rng([seed, pairs])
    entries = rng.choice(words, (pairs, 2), replace=False)
    lines = np.array([tokenizer.encode(LINE.format(*entry)) for entry in entries])
    context, width, value = lines.ravel(), lines.shape[1], lines.shape[1] - 3  # then "." and "\n"
    asked, cue = np.linspace(0, pairs - 1, PLACES).round().astype(int), tokenizer.encode(CUE)
    questions, answers = np.array([[*cue, *lines[k, :value]] for k in asked]), lines[asked, value]
    n, step = len(context), questions.shape[1]
    at = np.concatenate([np.arange(n), np.tile(n + np.arange(step), PLACES)])
    owner = np.concatenate([np.zeros(n), np.arange(1, PLACES + 1).repeat(step)])
    x = model.get_input_embeddings()(torch.tensor(np.append(context, questions))[None])
    ends, right = torch.arange(n + step - 1, len(at), step), {}
    for layer in (bb.Full(), STREAMING):
        stack, apart = (
            [layer] * model.config.num_hidden_layers,
            (owner == 0) | (owner == owner[:, None]),
        )
        logits = outputs(model, x, stack, at, apart, logits_to_keep=ends).logits[0]
        right[stack_text(stack)] = logits.argmax(1).numpy() == answers
    return {"context": n + step, "positions": asked * width + value, "right": right}


def retrieval(name: str, sizes: Sequence[int] = (40, 160), trials: int = 64) -> dict[str, Any]:
    model, tokenizer = load(name)
    words = sorted(x[1:] for x in tokenizer.get_vocab() if re.fullmatch("Ġ[a-z]{4,8}", x))
    words, lengths = [x for x in words if len(tokenizer.encode(f" {x}")) == 1], []
    for pairs in sizes:
        print(f"retrieval among {pairs} pairs", flush=True)
        runs, stacks = [_trial(model, tokenizer, words, pairs, seed) for seed in range(trials)], {}
        n, positions = runs[0]["context"], runs[0]["positions"]
        for text in runs[0]["right"]:
            share = np.mean([run["right"][text] for run in runs], axis=0)
            (low, high), support = wilson(share, trials), bb.reach(bb.parse(text), n)
            stacks[text] = {"accuracy": share, "low": low, "high": high, "support": support}
        lengths.append({"pairs": pairs, "context": n, "positions": positions, "stacks": stacks})
    return {
        "model": name,
        "method": f"The model is {name}. Each line of a list pairs two random words of one token"
        " each: a name, such as apple, and its code. After the list come the words “As listed"
        " above:” and one of the lines again, cut off just before its code. The model finds the"
        f" code if that is its likeliest next token. Each dot is the share of {trials} lists in"
        " which it did, and each bar is a 95% Wilson confidence interval.",
        "seeds": list(range(trials)),
        "lengths": lengths,
    }
