"""The config reader, or assert_model, on a tiny model of every causal-LM type in transformers.

Each type is built from four files: with its keys left out, with only its windows set small, with
its depth and schedule set too, and with a layer_types list. Each file is read as written, and as
transformers saves it again. Its reach is held against autograd, and its prices against the masks
of one pass and the cache that it leaves.

With --audit, assert_model runs on each type instead, and each alarm is held against a plain
comparison of logits that uses none of the audit. So is each warning about a padded batch, and the
lack of one. That is in float32, and then in bfloat16.
"""

import argparse
import copy
import json
import math
import random
import re
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))
import blindband as bb
from blindband.cli.ways import bill
from blindband.core.exact import support
from blindband.core.intervals import holds, runs
from blindband.core.layers import Causal
from blindband.describe import spans_text, stack_text
from blindband.read.config import read_config
from peers import tiny
from peers.tiny import Keys

Verdicts = Callable[[str], Iterator[tuple[str, str]]]  # for each file of a type, with the reason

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
# transformers' cache needs an attention layer, and sizes a BART-like decoder's by its encoder.
SIZED_BY_THE_ENCODER = ("blenderbot", "blenderbot-small", "plbart", "whisper")
FOR_A_CACHE: dict[str, Keys] = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", "mamba"] * 3},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"] * 3},
    **{name: {"encoder_layers": DEPTH} for name in SIZED_BY_THE_ENCODER},
}
BERT_DEPTH = 2  # with norms after the residual, a deep random model all but forgets its input
DEPTHS = r"(num_hidden|num|n|decoder)_layers?|num_blocks"
# A type gets the first verdict that any of its files has. Those before "right" fail the sweep.
READER_VERDICTS = ("wrong", "right", "refused", "not built")
AUDIT_VERDICTS = (
    "crash",
    "false alarm",
    "missed",
    "right",
    "padding",
    "fault",
    "refused",
    "not built",
)
MOVED = 1e-4  # of an output's size: well above float32's rounding, which routed experts show
DIFFERENT = 2e-5  # the same for logits with and without a cache
DRIFT_N, DRIFTS = 275, 2  # tokens; and times as far off, where right models are near 1
SHOWN_IN = {"float32": MOVED, "bfloat16": 0.1}  # a padded row that is farther off must be told of
MASKED = -5e3  # a score under this was masked; the oldest models add only -1e4
GREEDY = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def files(model_type: str, stray_window: bool = True) -> Iterator[tuple[str, Keys]]:
    """`stray_window` gives a sliding_window even to a type that has no use for one."""
    outer = tiny.defaults(model_type)
    default, keys = outer.get("text_config") or outer, tiny.shrunk(outer)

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
    given |= {"sliding_window": W} if stray_window and W not in given.values() else {}
    given |= GIVEN.get(model_type, {})
    yield "keys given", with_text(given)
    kinds = sorted({*(default.get("layer_types") or []), "full_attention"} - {"mlp"})
    if len(kinds) == 1:
        kinds.append("sliding_attention")
    irregular = [kinds[k * k % 7 % len(kinds)] for k in range(DEPTH - 1)] + [kinds[-1]]
    yield "a list given", with_text(given | {"layer_types": irregular})


def is_attention(f: Any, args: Any) -> bool:
    """Whether this call is a softmax over the N positions, and perhaps a sink logit."""
    shape = args[0].shape if "softmax" in f.__name__ else []
    return len(shape) > 2 and shape[-2] == N <= shape[-1]


class OwnKeyOnly(torch.overrides.TorchFunctionMode):
    """Every softmax over positions picks the query's own, so what still mixes is not attention."""

    def __torch_function__(self, f: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        out = f(*args, **options or {})
        if is_attention(f, args):
            return torch.eye(*out.shape[-2:]).expand_as(out).contiguous()
        return out.detach() if f.__name__ == "logsumexp" else out  # a sink logit's share


class Masks(torch.overrides.TorchFunctionMode):
    """The pairs that one head may read, in each softmax over positions."""

    def __init__(self) -> None:
        super().__init__()
        self.allowed: list[torch.Tensor] = []
        self.last = torch.empty(0)

    def __torch_function__(self, f: Any, _: Any, args: Any = (), options: Any = None) -> Any:
        if is_attention(f, args) and not torch.equal(args[0], self.last):  # DiffLlama repeats each
            self.last = args[0]
            self.allowed.append(args[0].flatten(0, -3)[0, :, :N] > MASKED)
        return f(*args, **options or {})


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
        return [spans_text(runs(by_position(g, n).any(1).numpy())) for (g,) in found]

    return hooked(model, torch.randint(3, 32, (1, n)), keep, True, calls)


def so_far(model: Any) -> list[Any]:
    """For each depth, the tokens whose replacement moves the last position. Sees side inputs."""
    ids = torch.randint(3, 16, (N,)) + 16 * torch.eye(N + 2, N, dtype=torch.long)

    def keep(x: torch.Tensor, y: torch.Tensor) -> Any:
        last = by_position(y, N + 2, N)[:, -1]
        return ((last[:N] - last[N]).abs().amax(1) > MOVED * last.abs().max()).numpy()

    return hooked(model, ids, keep)


@torch.no_grad()
def counted_prices(model: Any) -> Keys:
    """The scores of one pass, and the keys in its cache that its last token read."""
    ids = torch.randint(3, 32, (1, N))
    with Masks() as masks:
        model(input_ids=ids, use_cache=False)
    counted = {"scores": sum(int(x.sum()) for x in masks.allowed)}
    try:
        out = model(input_ids=ids, use_cache=True)
        cache = next(x for key, x in out.items() if re.search("cache|past", key))
        layers = getattr(cache, "self_attention_cache", cache).layers
    except Exception:  # it has no cache, or none that transformers can build at this size
        return counted
    filled = [x for x in layers if getattr(x, "keys", None) is not None and x.keys.numel()]
    # A window's cache drops its oldest key as soon as that is read, and some others drop none.
    held = [x.keys.shape[-2] + x.is_sliding for x in filled]
    # Layers that reuse keys come last. A looped model's cache is not in the order of its calls.
    read = [int(x[-1].sum()) for x in masks.allowed[: len(held)]]
    return counted | {"cached": sum(map(min, sorted(held), sorted(read)))}


def price_mismatch(file: Keys, counted: Keys) -> str:
    reading = read_config(file)
    priced = bill(reading.attending, N)
    if any("cache does evict" in x for x in reading.notes):  # by a window that no mask has
        counted = {"scores": counted["scores"]}
    wrong = [f"{key} is {x}, not {priced[key]}" for key, x in counted.items() if x != priced[key]]
    return "; ".join(wrong)


def measured(keys: Keys) -> Keys:
    model = tiny.stirred(tiny.built(keys))
    found = {
        "alone": alone(model, N, [N - 1, 9]),
        "so far": so_far(model),
        "prices": counted_prices(model),
    }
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
            if found[name][call] != [spans_text(support([x], m, i)) for x, m, i in rows]:
                reads = " and ".join(found[name][call])
                return f"layer {k}, {stack_text([layer])}, {name}, reads {reads}"
        reachable = holds(support(stack[: k + 1], N, N - 1), np.arange(N))
        if (leak := found["so far"][call] & ~reachable).any():
            return f"at depth {k + 1}, {spans_text(runs(leak))} is not blind"
    return ""


def reader_verdicts(model_type: str) -> Iterator[tuple[str, str]]:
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
                stacks.append((file, bb.from_config(file)))
            except ValueError as error:
                yield "refused", f"{name}: {error}"
        try:
            found = measured(keys) if stacks else {}
        except Exception as error:
            yield "not built", f"{name}: {error!r:.200}"
            continue
        for file, stack in stacks:
            fault = mismatch(stack, found) or price_mismatch(file, found["prices"])
            yield "wrong" if fault else "right", f"{name}: {fault or stack_text(stack)}"


@torch.no_grad()
def cut_logits(model: Any, ids: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    """When the tokens come in calls of these sizes."""
    parts, cache = [], dict[str, Any]()
    for chunk in torch.split(ids, list(sizes), dim=1):
        out = model(chunk, use_cache=True, **cache)
        cache = {key: x for key, x in out.items() if re.search("cache|past|^state", key)}
        parts.append(out.logits)
    return torch.cat(parts, 1)


@torch.no_grad()
def cut_error(model: Any, sizes: Sequence[int]) -> float:
    """How far that moves the logits, against their size."""
    ids = torch.randint(3, 32, (1, sum(sizes)))
    right = model(ids, use_cache=False).logits
    return float((cut_logits(model, ids, sizes) - right).abs().max() / right.abs().max())


@torch.no_grad()
def drift(model: Any) -> float:
    """In bfloat16, how many times as far from float32's logits decoding is as one pass is. Each is
    a median over the later positions, which a change of expert here and there does not move."""
    ids, coarse = torch.randint(3, 32, (1, DRIFT_N)), copy.deepcopy(model).bfloat16()
    right = model(ids, use_cache=False).logits
    decoded, whole = (
        (cut_logits(coarse, ids, sizes) - right).abs().amax(2)[:, DRIFT_N // 2 :].median()
        for sizes in ([1] * DRIFT_N, [DRIFT_N])
    )
    return float(decoded / whole)


@torch.no_grad()
def generate_error(model: Any, cache: str | None) -> float:
    """The same for the steps of greedy `generate`, against one pass over its result."""
    ids, steps = torch.randint(3, 32, (1, 2)), {"min_new_tokens": N, "max_new_tokens": N}
    out = model.generate(ids, cache_implementation=cache, suppress_tokens=[1], **steps, **GREEDY)
    right = model(out.sequences[:, :-1], use_cache=False).logits[0, 1:]
    return float((torch.cat(out.logits) - right).abs().max() / right.abs().max())


@torch.no_grad()
def padding_error(model: Any, padded: bool = True, in_a_batch_of: int = 2) -> float:
    """The same for a left-padded row in a batch, or for the other, against itself alone."""
    ids, mask = torch.randint(3, 32, (2, N)), torch.ones(2, N, dtype=torch.long)
    ids[1, :-W], mask[1, :-W] = model.generation_config.pad_token_id or 0, 0
    options = {**GREEDY, "min_new_tokens": W, "max_new_tokens": W}
    row, alone = (-1, np.s_[1:, -W:]) if padded else (0, np.s_[:1])
    together, right = (
        torch.stack(model.generate(ids[at], attention_mask=mask[at], **options).logits)
        for at in (np.s_[-in_a_batch_of:], alone)
    )
    return float((together[:, row] - right[:, 0]).abs().max() / right.abs().max())


def padding_verdict(model: Any, notes: list[str], least_shown: float) -> tuple[str, str]:
    if unchecked := [note for note in notes if "padded batch was not checked" in note]:
        return "right", unchecked[0]
    if told := [note for note in notes if "other logits than alone" in note]:
        off = plain_error(model, told[0])
        return "padding" if off > DIFFERENT else "false alarm", f"logits off by {off:.1e}"
    off = max(padding_error(model, in_a_batch_of=size) for size in (2, 1))
    return ("missed", f"padded, logits off by {off:.1e}") if off > least_shown else ("right", "")


def plain_error(model: Any, title: str) -> float:
    """By the plain comparison that an alarm with this title speaks of. Infinite if that raises."""
    if "left-padded" in title:
        return padding_error(model, "beside" not in title, 1 if "batch of one" in title else 2)
    if not title.startswith("generate"):
        return cut_error(model, [N // 2] * 2 if "several tokens" in title else [2] + [1] * N)
    try:
        return generate_error(model, "static" if "static" in title else None)
    except Exception:
        return math.inf if "does not run" in title else 0.0


def audit_verdict(model: Any, dtype: str) -> tuple[str, str]:
    """The audit runs in that type, and the plain comparisons in float32, but for a drift."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            bb.assert_model(copy.deepcopy(model).to(getattr(torch, dtype)))
    except ValueError as error:
        return "refused", str(error)
    except AssertionError as error:
        title = str(error).splitlines()[0]
        off = plain_error(model, title)
        if off <= DIFFERENT and dtype == "bfloat16" and (times := drift(model)) > DRIFTS:
            return "fault", f"decoding is {times:.1f} times as far off as one pass; {title}"
        return "fault" if off > DIFFERENT else "false alarm", f"logits off by {off:.1e}; {title}"
    except Exception as error:
        return "crash", repr(error)
    return padding_verdict(model, [str(warning.message) for warning in caught], SHOWN_IN[dtype])


def audit_verdicts(model_type: str, dtype: str) -> Iterator[tuple[str, str]]:
    """On the richest file whose model runs."""
    try:
        tried = dict(files(model_type, stray_window=False))
    except Exception as error:
        yield "not built", f"it has no default config: {error!r:.200}"
        return
    for name in ("keys given", "windows given", "keys left out"):
        try:
            keys = tried[name] | FOR_A_CACHE.get(model_type, {})
            if "type_vocab_size" in tiny.defaults(model_type):
                keys["num_hidden_layers"] = BERT_DEPTH
            model = tiny.stirred(tiny.built(keys))
            with torch.no_grad():
                model(torch.randint(3, 32, (1, N)), use_cache=False)
        except Exception as error:
            yield "not built", f"{name}: {error!r:.200}"
            continue
        yield audit_verdict(model, dtype)
        return


def sweep(
    types: Sequence[str], verdicts: Verdicts, order: Sequence[str], name: str, verbose: bool
) -> bool:
    """Print a line for each type, and the counts. Whether no verdict fails the sweep."""
    start, by_verdict = time.monotonic(), defaultdict(list)
    for done, model_type in enumerate(types, 1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = list(verdicts(model_type))
        verdict, why = min(found, key=lambda x: order.index(x[0]))
        by_verdict[verdict].append(model_type)
        print(f"{done:3}/{len(types)} {model_type:26}{verdict:12}{why:.140}", flush=True)
        if verbose:
            print(*(f"{'':12}{x:10}{why}" for x, why in dict.fromkeys(found)), sep="\n")
    counts = ", ".join(f"{len(by_verdict[x])} {x}" for x in order)
    seconds = time.monotonic() - start
    print(f"transformers {transformers.__version__}, {name}, {seconds:.0f} s: {counts}")
    return not any(by_verdict[x] for x in order[: order.index("right")])


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types (all)")
    parser.add_argument("--audit", action="store_true", help="run assert_model, not the reader")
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
    if not args.audit:
        return int(not sweep(types, reader_verdicts, READER_VERDICTS, "the reader", args.verbose))
    passed = [
        sweep(types, partial(audit_verdicts, dtype=dtype), AUDIT_VERDICTS, dtype, args.verbose)
        for dtype in SHOWN_IN
    ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
