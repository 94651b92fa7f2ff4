"""From a config's keys to a kind for each layer: the rules that the families are built from.

A layer that holds both attention and a recurrence counts as recurrent, so that no window can put a
band in it. `c` is always the config's keys.
"""

import json
from collections.abc import Callable, Container, Iterable, Mapping
from enum import Enum
from itertools import cycle, islice
from typing import Any

from ..core.limits import MAX_DEPTH, whole_number
from .keys import Keys


class Mixing(Enum):
    """How a layer mixes positions, with the names that configs give it."""

    FULL = ("full_attention", "attention", "global", "*")
    WINDOW = ("sliding_attention", "local")
    CHUNK = ("chunked_attention",)
    RECURRENT = ("linear_attention", "mamba", "hybrid", "recurrent", "M")
    CONV = ("conv",)
    POINTWISE = ("moe", "mlp", "E", "-")


FULL, WINDOW, CHUNK, RECURRENT, CONV, POINTWISE = Mixing
Kinds = list[Mixing]
Rule = Callable[[Keys, int], Kinds]  # from the keys and the depth
Layers = Callable[[Keys, int], Container[int]]  # some of them, from the same
Amendment = Callable[[Keys, Kinds], Kinds]  # what a family does on top of its rule or its list
LayerList = tuple[str, list[Any]]  # a key, and the name that it gives each layer


def kinds_named(key: str, names: list[Any], allowed: Iterable[Mixing]) -> Kinds:
    whole_number(f"the length of {key}", len(names), most=MAX_DEPTH)
    known = {name: kind for kind in allowed for name in kind.value}
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"{key} has {json.dumps(name):.40}, which this family has no rule for")
    return [known[name] for name in names]


def full_at(full: Container[int], depth: int, others: Mixing) -> Kinds:
    return [FULL if i in full else others for i in range(depth)]


def window_if_set(c: Keys) -> Mixing:
    return FULL if c["sliding_window"] is None else WINDOW


# Rules that several families share


def repeat(*pattern: Mixing, first: Iterable[Mixing] = ()) -> Rule:
    return lambda c, depth: [*first, *islice(cycle(pattern), depth)][:depth]


all_full = repeat(FULL)
all_recurrent = repeat(RECURRENT)


def full_every(nth: int | str, others: Mixing = WINDOW) -> Rule:
    """Every nth layer is full; nth is a number or the key that holds it."""

    def rule(c: Keys, depth: int) -> Kinds:
        period = nth if isinstance(nth, int) else c.number(nth)
        return full_at(range(period - 1, depth, period), depth, others)

    return rule


def full_if(full: Callable[[int, int], bool], others: Mixing = WINDOW) -> Rule:
    """Layer i is full if full(i, depth)."""
    return lambda c, depth: [FULL if full(i, depth) else others for i in range(depth)]


def all_windows_if_set(c: Keys, depth: int) -> Kinds:
    return [window_if_set(c)] * depth


def switched(full: Layers) -> Rule:
    """Windows only if use_sliding_window is on, and then not in the layers that stay full."""

    def rule(c: Keys, depth: int) -> Kinds:
        if not c.switch("use_sliding_window"):
            return [FULL] * depth
        return full_at(full(c, depth), depth, window_if_set(c))

    return rule


def below_max_window_layers(c: Keys, depth: int) -> range:
    return range(c.number("max_window_layers", 0))


def odd_or_from_max_window_layers(c: Keys, depth: int) -> set[int]:
    return {*range(1, depth, 2), *range(c.number("max_window_layers", 0), depth)}


def with_rope(c: Keys, depth: int) -> set[int]:
    """In no_rope_layers, 1 means that the layer does have RoPE."""
    flags = c.items("no_rope_layers")
    if not flags:
        period = c.number("no_rope_layer_interval")
        return {i for i in range(depth) if (i + 1) % period}
    for i in range(depth):
        if i >= len(flags) or flags[i] not in (0, 1):
            raise ValueError(f"no_rope_layers has no 0 or 1 for layer {i}")
    return {i for i in range(depth) if flags[i]}


# Rules of one family


def llama4(c: Keys, depth: int) -> Kinds:
    chunked = set() if c["attention_chunk_size"] is None else with_rope(c, depth)
    return full_at(set(range(depth)) - chunked, depth, CHUNK)


def jamba(c: Keys, depth: int) -> Kinds:
    period = c.number("attn_layer_period")
    offset = c.number("attn_layer_offset", 0, period - 1)
    return full_at(range(offset, depth, period), depth, RECURRENT)


def bamba(c: Keys, depth: int) -> Kinds:
    return full_at(c.indices("attn_layer_indices"), depth, RECURRENT)


def zamba_hybrids(c: Keys, depth: int) -> set[int]:
    """The third layer, and then one in each period, if the offset lies within that."""
    period, offset = c.number("attn_layer_period"), c.number("attn_layer_offset", 0)
    return {2, *(k for k in range(3, depth) if (k - 3) % period == offset)}


def zamba2_hybrids(c: Keys, depth: int) -> set[int]:
    return {*range(6, 43, 6), 47, 51}


def lfm2(c: Keys, depth: int) -> Kinds:
    full = range(depth) if c["full_attn_idxs"] is None else c.indices("full_attn_idxs")
    return full_at(full, depth, CONV)


def griffin(c: Keys, depth: int) -> Kinds:
    """Here "attention" is a window."""
    kinds = kinds_named("block_types", c.items("block_types"), [FULL, RECURRENT])
    return repeat(*(WINDOW if kind is FULL else kind for kind in kinds))(c, depth)


def kimi(c: Keys, depth: int) -> Kinds:
    """Its two lists count layers from 1."""
    nested = c["linear_attn_config"]
    if not isinstance(nested, Mapping | None):
        raise ValueError(f"linear_attn_config must be an object, not {nested!r:.40}")
    lists = Keys(nested or {})
    if not (lists.has("full_attn_layers") and lists.has("kda_layers")):
        return full_at(range(4, depth, 4), depth, RECURRENT)
    full, recurrent = lists.indices("full_attn_layers"), lists.indices("kda_layers")
    if full | recurrent != set(range(1, depth + 1)):
        raise ValueError(f"linear_attn_config must list layers 1 to {depth}")
    return full_at({i - 1 for i in full - recurrent}, depth, RECURRENT)


def mllama(c: Keys, depth: int) -> Kinds:
    """Cross-attention layers read the image, and mix no text positions."""
    key = "cross_attention_layers"
    cross = range(3, 39, 5) if c[key] is None else c.indices(key)
    return [POINTWISE if i in cross else FULL for i in range(depth)]


def cohere2_moe(c: Keys, depth: int) -> Kinds:
    dense = c.number("first_k_dense_replace", 0, depth)
    first = full_every("prefix_dense_sliding_window_pattern")(c, dense)
    return first + full_every("sliding_window_pattern")(c, depth - dense)


def dots1(c: Keys, depth: int) -> Kinds:
    return full_at(below_max_window_layers(c, depth), depth, window_if_set(c))


def modernbert(c: Keys, depth: int) -> Kinds:
    return full_at(range(0, depth, c.number("global_attn_every_n_layers")), depth, WINDOW)


def dory(c: Keys, depth: int) -> Kinds:
    """The middle layers run n_recurrent_loops times, and each run adds reach."""
    if c["recurrent_kv_cache_mode"] not in (None, "per_loop"):
        raise ValueError("recurrent_kv_cache_mode makes the loops share a cache, which has no rule")
    names = c.items("layer_types")
    step = 2 if "mlp" in names else 1  # saved files count attention and MLP apart
    if names:
        kinds = kinds_named("layer_types", names[::step], [FULL, WINDOW])
    else:
        kinds = full_every(4)(c, depth)
    first = c.number("n_input_layers", 0) // step
    middle = depth // step - first - c.number("n_output_layers", 0) // step
    stated = middle
    if c["n_recurrent_layers"] is not None:
        stated = c.number("n_recurrent_layers", 0) // step
    if len(kinds) != depth // step or not 0 <= middle == stated:
        raise ValueError(
            "layer_types and n_input_layers, n_recurrent_layers and so on do not add up"
        )
    loops = c.number("n_recurrent_loops", most=MAX_DEPTH // max(middle, 1))
    return kinds[:first] + kinds[first : first + middle] * loops + kinds[first + middle :]


# Lists that a config holds in a short form


def gpt_neo_list(c: Keys) -> LayerList:
    key = "attention_types"
    names: list[Any] = []
    for entry in c.items(key) or [[["global", "local"], 12]]:
        match entry:
            case [[*kinds], count]:
                times = whole_number(f"a count in {key}", count, 0, MAX_DEPTH)
                whole_number(f"the length of {key}", len(names) + len(kinds) * times, 0, MAX_DEPTH)
                names += kinds * times
            case _:
                raise ValueError(f"{key} must list [kinds, count]")
    return key, names


def nemotron_list(c: Keys) -> LayerList:
    return "hybrid_override_pattern", list(str(c["hybrid_override_pattern"]))


# Amendments


def last_is_full(c: Keys, kinds: Kinds) -> Kinds:
    return [*kinds[:-1], FULL]


def attention_slides_if_set(c: Keys, kinds: Kinds) -> Kinds:
    return [window_if_set(c) if kind is FULL else kind for kind in kinds]


def two_attentions_a_block(c: Keys, kinds: Kinds) -> Kinds:
    """num_layers counts blocks. num_hidden_layers counts attentions, and an odd one is dropped."""
    return kinds * 2 if c["num_hidden_layers"] is None else kinds[: len(kinds) // 2 * 2]


def must_match_hybrid_pattern(c: Keys, kinds: Kinds) -> Kinds:
    """transformers ignores that key, but a file's own code may follow it."""
    pattern = [WINDOW if slides else FULL for slides in c.items("hybrid_layer_pattern")]
    if pattern and pattern != kinds:
        raise ValueError("hybrid_layer_pattern differs from the layers that transformers builds")
    return kinds
