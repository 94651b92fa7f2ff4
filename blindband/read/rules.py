"""From a config's keys to a letter for each layer: the rules that the families are built from.

F is full, W window, C chunk, S recurrent, K conv and P pointwise. A layer that holds both attention
and a recurrence is S, so that no window can put a band in it.
"""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any

from ..core.layers import MAX_CONTEXT, MAX_DEPTH, whole


@dataclass(frozen=True)
class Keys:
    """A config, read with its family's defaults. An absent key takes the default; null does not."""

    values: Mapping[str, Any]
    defaults: Mapping[str, Any]
    read: set[str] = field(default_factory=set)

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return self.values.get(key, self.defaults.get(key))

    def first(self, *keys: str) -> str:
        """Of several names for one setting, the first that the file has, else the last."""
        unset = [x for x in ("num_blocks", "sliding_window_size") if self.values.get(x) is None]
        return next((key for key in keys if key in self.values and key not in unset), keys[-1])

    def number(self, key: str, least: int = 1, most: int = MAX_CONTEXT) -> int:
        value = self[key]
        if value is None:
            raise ValueError(f"{key} is null or missing, but this model needs it")
        return whole(
            key, int(value) if type(value) is float and value % 1 == 0 else value, least, most
        )

    def switch(self, key: str) -> bool:
        if self[key] not in (True, False, None):
            raise ValueError(f"{key} must be true or false, not {self[key]!r:.40}")
        return bool(self[key])

    def items(self, key: str) -> list[Any]:
        if not isinstance(self[key], list | tuple | None):
            raise ValueError(f"{key} must be a list, not {self[key]!r:.40}")
        return list(self[key] or [])

    def indices(self, key: str) -> set[int]:
        return {whole(f"an entry of {key}", entry, 0) for entry in self.items(key)}


Rule = Callable[[Keys, int], str]  # from the keys and the depth
NAMES = {
    "F": ("full_attention", "attention", "global", "*"),
    "W": ("sliding_attention", "local"),
    "C": ("chunked_attention",),
    "S": ("linear_attention", "mamba", "hybrid", "recurrent", "M"),
    "K": ("conv",),
    "P": ("moe", "mlp", "E", "-"),
}


def letters(key: str, names: list[Any], allowed: str) -> str:
    """The letters for a per-layer list of names."""
    whole(f"the length of {key}", len(names), most=MAX_DEPTH)
    known = {name: letter for letter in allowed for name in NAMES[letter]}
    for name in names:
        if not isinstance(name, str) or name not in known:
            raise ValueError(f"{key} has {json.dumps(name):.40}, which this family has no rule for")
    return "".join(known[name] for name in names)


def full_at(full: Container[int], depth: int, others: str) -> str:
    return "".join("F" if i in full else others for i in range(depth))


def always(letter: str) -> Rule:
    return lambda c, depth: letter * depth


def every(nth: int | str, others: str = "W") -> Rule:
    """Every nth layer is full; nth is a number or the key that holds it."""

    def rule(c: Keys, depth: int) -> str:
        period = nth if isinstance(nth, int) else c.number(nth)
        return full_at(range(period - 1, depth, period), depth, others)

    return rule


def full_if(full: Callable[[int, int], bool], others: str = "W") -> Rule:
    """Layer i is full if full(i, depth)."""
    return lambda c, depth: "".join("F" if full(i, depth) else others for i in range(depth))


def uniform(c: Keys, depth: int) -> str:
    return ("F" if c["sliding_window"] is None else "W") * depth


def switched(full: Callable[[Keys, int], Container[int]]) -> Rule:
    """Windows only if use_sliding_window is on, and then not in the layers that stay full."""

    def rule(c: Keys, depth: int) -> str:
        if not c.switch("use_sliding_window"):
            return "F" * depth
        return full_at(full(c, depth), depth, uniform(c, 1))

    return rule


def with_rope(c: Keys, depth: int) -> set[int]:
    """In no_rope_layers, 1 means that the layer does have RoPE."""
    if not (listed := c.items("no_rope_layers")):
        period = c.number("no_rope_layer_interval")
        return {i for i in range(depth) if (i + 1) % period}
    for i in range(depth):
        if i >= len(listed) or listed[i] not in (0, 1):
            raise ValueError(f"no_rope_layers has no 0 or 1 for layer {i}")
    return {i for i in range(depth) if listed[i]}


def llama4(c: Keys, depth: int) -> str:
    chunked = set() if c["attention_chunk_size"] is None else with_rope(c, depth)
    return full_at(set(range(depth)) - chunked, depth, "C")


def jamba(c: Keys, depth: int) -> str:
    period = c.number("attn_layer_period")
    return full_at(range(c.number("attn_layer_offset", 0, period - 1), depth, period), depth, "S")


def bamba(c: Keys, depth: int) -> str:
    return full_at(c.indices("attn_layer_indices"), depth, "S")


def lfm2(c: Keys, depth: int) -> str:
    full = range(depth) if c["full_attn_idxs"] is None else c.indices("full_attn_idxs")
    return full_at(full, depth, "K")


def griffin(c: Keys, depth: int) -> str:
    kinds = letters("block_types", c.items("block_types"), "FS")
    return "".join(islice(cycle(kinds), depth)).replace("F", "W")  # here "attention" is a window


def gpt_neo(c: Keys) -> tuple[str, list[Any]]:
    names: list[Any] = []
    for entry in c.items("attention_types") or [[["global", "local"], 12]]:
        match entry:
            case [[*kinds], count]:
                times = whole("a count in attention_types", count, 0, MAX_DEPTH)
                whole(
                    "the length of attention_types", len(names) + len(kinds) * times, 0, MAX_DEPTH
                )
                names += kinds * times
            case _:
                raise ValueError("attention_types must list [kinds, count]")
    return "attention_types", names


def nemotron(c: Keys) -> tuple[str, list[Any]]:
    return "hybrid_override_pattern", list(str(c["hybrid_override_pattern"]))


def kimi(c: Keys, depth: int) -> str:
    lists = Keys(
        c["linear_attn_config"] if isinstance(c["linear_attn_config"], Mapping) else {}, {}
    )
    if not {"full_attn_layers", "kda_layers"} <= set(lists.values):
        return full_at(range(4, depth, 4), depth, "S")
    full, recurrent = lists.indices("full_attn_layers"), lists.indices("kda_layers")
    if full | recurrent != set(range(1, depth + 1)):
        raise ValueError(f"linear_attn_config must list layers 1 to {depth}")
    return full_at({i - 1 for i in full - recurrent}, depth, "S")


def mllama(c: Keys, depth: int) -> str:
    """Cross-attention layers read the image, and mix no text positions."""
    key = "cross_attention_layers"
    cross = range(3, 39, 5) if c[key] is None else c.indices(key)
    return "".join("P" if i in cross else "F" for i in range(depth))


def cohere2_moe(c: Keys, depth: int) -> str:
    dense = c.number("first_k_dense_replace", 0, depth)
    first = every("prefix_dense_sliding_window_pattern")(c, dense)
    return first + every("sliding_window_pattern")(c, depth - dense)


def dots1(c: Keys, depth: int) -> str:
    return full_at(range(c.number("max_window_layers", 0)), depth, uniform(c, 1))


def modernbert(c: Keys, depth: int) -> str:
    return full_at(range(0, depth, c.number("global_attn_every_n_layers")), depth, "W")


def dory(c: Keys, depth: int) -> str:
    """The middle layers run n_recurrent_loops times, and each run adds reach."""
    listed = c.items("layer_types")
    step = 2 if "mlp" in listed else 1  # saved files count attention and MLP apart
    kinds = letters("layer_types", listed[::step], "FW") if listed else every(4)(c, depth)
    first, last = (c.number(f"n_{end}_layers", 0) // step for end in ("input", "output"))
    middle = depth // step - first - last
    stated = (
        middle if c["n_recurrent_layers"] is None else c.number("n_recurrent_layers", 0) // step
    )
    if len(kinds) != depth // step or not 0 <= middle == stated:
        raise ValueError(
            "layer_types and n_input_layers, n_recurrent_layers and so on do not add up"
        )
    loops = c.number("n_recurrent_loops", most=MAX_DEPTH // max(middle, 1))
    return kinds[:first] + kinds[first : first + middle] * loops + kinds[first + middle :]
