"""The config reader against a tiny model of every causal-LM type in the installed transformers.

Each type is built from four files: with its keys left out, with only its windows set small, with
its depth and schedule set too, and with a layer_types list. Each file is read as written, and as
transformers saves it again.
"""

import argparse
import json
import random
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))
import blindband as bb
from blindband.core.exact import support
from blindband.core.intervals import holds, runs
from blindband.core.layers import Causal
from blindband.read.text import intervals, show
from peers import tiny
from peers.tiny import Keys

N, DEPTH, W = 23, 9, 6
LONGEST, FIRST = 8192, 5  # a default window is measured at its own length, in the first layers
LIMITS = r"(?<!use_sliding_)window(_size)?$|^local_attention$|attention_chunk_size"
LIMITS += r"|index_topk$|indexer_budget"
PERIODS = r"^sliding_window_pattern|every_n_layers|layer_group_size"
# What else a type needs at this depth, or reads though it has no default.
GIVEN: dict[str, Keys] = {
    "cohere2_moe": {"first_k_dense_replace": 2},
    "dory": {"n_input_layers": 2, "n_output_layers": 1},
    "gpt_neo": {"attention_types": [[["local", "global", "local"], 3]]},
    "kimi_linear": {
        "linear_attn_config": {"full_attn_layers": [2, 9], "kda_layers": [1, *range(3, 9)]}
    },
    "mimo_v2_flash": {"sliding_window_size": W - 2},
    "zamba2": {"layers_block_type": ["mamba", "mamba", "hybrid"] * 3},
}
DEPTHS = r"(num_hidden|num|n|decoder)_layers?|num_blocks"
VERDICTS = ("wrong", "right", "refused", "not built")  # a type gets the first that any file has


def files(model_type: str) -> Iterator[tuple[str, Keys]]:
    whole = tiny.defaults(model_type)
    default, keys = whole.get("text_config") or whole, tiny.shrunk(whole)

    def with_text(more: Keys) -> Keys:
        nested = "text_config" in keys
        return keys | ({"text_config": keys["text_config"] | more} if nested else more)

    yield "keys left out", keys
    given: Keys = {key: W for key in default if re.search(LIMITS, key)}
    if given:
        yield "windows given", with_text(given)
    given |= {key: DEPTH for key in default if re.fullmatch(DEPTHS, key)}
    given |= {key: True for key in ("use_sliding_window", "is_decoder", "causal") if key in default}
    given |= {"max_window_layers": 4} if "max_window_layers" in default else {}
    given |= {"num_kv_shared_layers": 2} if "num_kv_shared_layers" in default else {}
    given |= {"is_encoder_decoder": False} if default.get("is_encoder_decoder") else {}
    given |= {"attention_type": "original_full"} if "attention_type" in default else {}
    given |= {key: 3 for key in default if re.search(PERIODS, key)}
    given |= {"sliding_window": W} if W not in given.values() else {}
    given |= GIVEN.get(model_type, {})
    yield "keys given", with_text(given)
    kinds = sorted({*(default.get("layer_types") or []), "full_attention"} - {"mlp"})
    kinds += ["sliding_attention"] * (len(kinds) == 1)
    listed = [kinds[k * k % 7 % len(kinds)] for k in range(DEPTH - 1)] + [kinds[-1]]
    yield "a list given", with_text(given | {"layer_types": listed})


class OwnKeyOnly(torch.overrides.TorchFunctionMode):
    """Every softmax over positions picks the query's own, so what still mixes is not attention."""

    def __torch_function__(self, f: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        out = f(*args, **options or {})
        if "softmax" in f.__name__ and out.ndim > 2 and out.shape[-2] == N <= out.shape[-1]:
            return torch.eye(*out.shape[-2:]).expand_as(out).contiguous()
        return out.detach() if f.__name__ == "logsumexp" else out  # a sink logit's share


class Enough(Exception):
    """Ends a pass early."""


def layers_of(model: Any) -> Any:
    lists = {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.ModuleList)}
    text = [x for name, x in lists.items() if not re.search("vision|image|audio", name)]
    return lists.get("transformer.attentions") or max(
        text, key=lambda x: sum(p.numel() for p in x.parameters())
    )


def hooked(
    model: Any, ids: torch.Tensor, keep: Any, grad: bool = False, calls: int = 0
) -> list[Any]:
    """keep(input, output) for each call of a layer. Each call's input is a new leaf."""
    kept, handles = [], []

    def enter(layer: Any, args: Any, options: Any) -> Any:
        leaves.append((args[0] if args else options["hidden_states"]).detach().requires_grad_(grad))
        torch.set_grad_enabled(grad)
        own = leaves[-1].clone()
        return ((own, *args[1:]), options) if args else (args, options | {"hidden_states": own})

    def leave(layer: Any, args: Any, out: Any) -> None:
        kept.append(keep(leaves.pop(), out[0] if isinstance(out, tuple | list) else out))
        torch.set_grad_enabled(False)
        if len(kept) == calls:
            raise Enough

    leaves: list[torch.Tensor] = []
    for layer in set(layers_of(model)):
        handles += [layer.register_forward_pre_hook(enter, with_kwargs=True)]
        handles += [layer.register_forward_hook(leave)]
    try:
        with torch.no_grad(), suppress(Enough):
            model(input_ids=ids, use_cache=False)
    finally:
        for handle in handles:
            handle.remove()
    return kept


def by_position(x: torch.Tensor, *sizes: int) -> torch.Tensor:
    """The axes of these sizes first, and all others flattened."""
    axes = [list(x.shape).index(size) for size in sizes]
    return x.movedim(axes, list(range(len(axes)))).reshape(*sizes, -1)


def alone(model: Any, n: int, rows: Sequence[int], calls: int = 0) -> list[list[str]]:
    """For each layer by itself and each of these outputs, the inputs that have a gradient."""

    def keep(x: torch.Tensor, y: torch.Tensor) -> list[str]:
        outputs = [by_position(y, n)[i] for i in rows]
        found = [torch.autograd.grad(o, x, torch.randn_like(o), retain_graph=True) for o in outputs]
        return [intervals(runs(by_position(g, n).any(1).numpy())) for (g,) in found]

    return hooked(model, torch.randint(3, 32, (1, n)), keep, True, calls)


def so_far(model: Any) -> list[Any]:
    """For each depth, the tokens whose replacement moves the last position. Sees side inputs."""
    ids = torch.randint(3, 16, (N,)) + 16 * torch.eye(N + 2, N, dtype=torch.long)

    def keep(x: torch.Tensor, y: torch.Tensor) -> Any:
        last = by_position(y, N + 2, N)[:, -1]
        return ((last[:N] - last[N]).abs().amax(1) > 1e-4 * last.abs().max()).numpy()

    return hooked(model, ids, keep)


def measured(keys: Keys) -> Keys:
    model = tiny.stirred(tiny.built(keys))
    found = {"alone": alone(model, N, [N - 1, 9]), "so far": so_far(model)}
    with OwnKeyOnly():
        found["without attention"] = alone(model, N, [N - 1])
    text = model.config.get_text_config().to_dict()
    sizes = [x for key, x in text.items() if re.search(LIMITS, key) and type(x) is int]
    n = max((x for x in sizes if N <= x <= LONGEST), default=0) + 8
    if n > N:  # a default window shows only past its own length
        length = {"max_position_embeddings": n} if "max_position_embeddings" in text else {}
        attention = "sdpa" if model._supports_sdpa else "eager"
        found["long"] = alone(
            tiny.stirred(tiny.built(keys | length, attention=attention)), n, [-1], FIRST
        )
    return found | {"n": n, "twice": keys["model_type"] == "longcat_flash"}


def mismatch(stack: list[Causal], found: Keys) -> str:
    """The first difference between a stack and a measured model."""
    pointwise = [f"[{N - 1}, {N - 1}]", "[9, 9]"]
    calls = [k for k, rows in enumerate(found["alone"]) if rows != pointwise]
    mixing = [k for k, layer in enumerate(stack) if layer != bb.Conv(1)]
    if found["twice"]:  # LongCat's blocks attend twice
        mixing = mixing[1::2]
    if len(calls) != len(mixing):
        return f"{len(calls)} layers mix positions, not {len(mixing)}"
    for call, k in zip(calls, mixing, strict=True):
        layer, n = stack[k], found["n"]
        rest = layer if isinstance(layer, bb.SSM | bb.Conv) else bb.Conv(1)
        meant: dict[str, list[tuple[Causal, int, int]]] = {
            "alone": [(layer, N, N - 1), (layer, N, 9)],
            "without attention": [(rest, N, N - 1)],
        }
        # A state underflows before a long run ends.
        if call < len(found.get("long", [])) and not isinstance(layer, bb.SSM):
            meant["long"] = [(layer, n, n - 1)]
        for name, rows in meant.items():
            if found[name][call] != [intervals(support([x], m, i)) for x, m, i in rows]:
                return (
                    f"layer {k}, {show([layer])}, {name}, reads {' and '.join(found[name][call])}"
                )
        reachable = holds(support(stack[: k + 1], N, N - 1), np.arange(N))
        if (leak := found["so far"][call] & ~reachable).any():
            return f"at depth {k + 1}, {intervals(runs(leak))} is not blind"
    return ""


def verdicts(model_type: str) -> Iterator[tuple[str, str]]:
    try:
        tried = list(files(model_type))
    except Exception as error:
        yield "not built", f"it has no default config: {error!r:.200}"
        return
    for name, keys in tried:
        try:
            saved = json.loads(tiny.config(keys).to_json_string())
            saved["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
        except Exception as error:
            yield "not built", f"{name}: {error!r:.200}"
            continue
        stacks = []
        for file in (keys, saved):
            try:
                stacks.append(bb.from_config(file))
            except ValueError as error:
                yield "refused", f"{name}: {error}"
        try:
            found = measured(keys) if stacks else {}
        except Exception as error:
            yield "not built", f"{name}: {error!r:.200}"
            continue
        for stack in stacks:
            fault = mismatch(stack, found)
            yield "wrong" if fault else "right", f"{name}: {fault or show(stack)}"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types (all)")
    parser.add_argument("--sample", type=int, metavar="N", help="only N of them, drawn by --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="a line for every file")
    args = parser.parse_args(argv)
    types = args.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if unknown := set(types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal-LM type {' or '.join(unknown)}")
    if args.sample:
        types = random.Random(args.seed).sample(types, min(args.sample, len(types)))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    start, by_verdict = time.monotonic(), defaultdict(list)
    for done, model_type in enumerate(types, 1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = list(verdicts(model_type))
        verdict, why = min(found, key=lambda x: VERDICTS.index(x[0]))
        by_verdict[verdict].append(model_type)
        print(f"{done:3}/{len(types)} {model_type:26}{verdict:10}{why:.110}", flush=True)
        if args.verbose:
            print(*(f"{'':12}{x:10}{why}" for x, why in dict.fromkeys(found)), sep="\n")
    counts = ", ".join(f"{len(by_verdict[x])} {x}" for x in (*VERDICTS[1:], "wrong"))
    print(f"transformers {transformers.__version__}, {time.monotonic() - start:.0f} s: {counts}")
    return 1 if by_verdict["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
