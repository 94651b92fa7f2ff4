"""How each model family's config keys decide what its layers read, as of transformers 5.27.

A rule gives each layer a letter: F full, W window, C chunk, S recurrent, K conv, P pointwise.
A layer that holds both attention and a recurrence is S, so that no window can put a band in it.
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
        return next((key for key in keys if key in self.values), keys[-1])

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
            raise ValueError(f"{key} has {json.dumps(name):.40}, which this family cannot run")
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


@dataclass(frozen=True)
class Family:
    depth: int | None  # the default number of layers; None if the list's length decides
    rule: Rule = field(default=always("F"))
    window: int | None = None  # the default sliding_window
    listed: str = ""  # the letters that an explicit list may hold; none if lists are ignored
    defaults: Mapping[str, Any] = field(default_factory=dict)
    lists: tuple[str, ...] = ("layer_types",)  # the keys of that list, strongest first
    expand: Callable[[Keys], tuple[str, list[Any]]] | None = None  # the list, from a short form
    depth_key: str = "num_hidden_layers"
    window_keys: tuple[str, ...] = ("sliding_window",)  # strongest first


PATTERN, INTERVAL, M = "sliding_window_pattern", "full_attention_interval", "max_window_layers"
ROPE = {"no_rope_layer_interval": 4}
BLOCKS = ("layer_types", "layers_block_type")
from_m = switched(lambda c, depth: range(c.number(M, 0)))
even_below_m = switched(lambda c, depth: {*range(1, depth, 2), *range(c.number(M, 0), depth)})

FAMILIES = {
    "llama": Family(32),
    "gpt2": Family(12, depth_key="n_layer"),
    "mistral": Family(32, uniform, 4096),
    "mixtral": Family(32, uniform),
    "phi3": Family(32, uniform),
    "phimoe": Family(32, uniform),
    "starcoder2": Family(30, uniform),
    "ministral3": Family(34, uniform),
    "ministral": Family(32, always("W"), 4096, "FW"),
    "qwen2": Family(32, from_m, 4096, "FW", {M: 28}),
    "qwen3": Family(32, from_m, 4096, "FW", {M: 28}),
    "qwen2_moe": Family(24, even_below_m, 4096, "FW", {M: 28}),
    "qwen3_moe": Family(24, switched(lambda c, depth: ()), 4096),
    "gemma2": Family(26, every(2), 4096, "FW"),
    "gemma3_text": Family(26, every(PATTERN), 4096, "FW", {PATTERN: 6}),
    "gemma3n_text": Family(35, every(5), 512, "FW", {"num_kv_shared_layers": 15}),
    "gemma4_text": Family(30, every(6), 512, "FW", {"num_kv_shared_layers": 0}),
    "gpt_oss": Family(36, every(2), 128, "FW"),  # its sinks are logits, not tokens
    "cohere2": Family(40, every(PATTERN), 4096, "FW", {PATTERN: 4}),
    "olmo3": Family(32, every(4), 4096, "FW"),
    "exaone4": Family(32, every(PATTERN), 4096, "FW", {PATTERN: 4}),
    "smollm3": Family(36, switched(with_rope), None, "FW", ROPE),
    "llama4_text": Family(48, llama4, None, "FC", {"attention_chunk_size": 8192, **ROPE}),
    "gpt_neo": Family(
        24, window=256, listed="FW", lists=("attention_layers",), expand=gpt_neo,
        depth_key="num_layers", window_keys=("window_size",),
    ),
    "recurrent_gemma": Family(
        26, griffin, 2048, defaults={"block_types": ["recurrent", "recurrent", "attention"]},
        window_keys=("sliding_window", "attention_window_size"),
    ),
    "jamba": Family(32, jamba, defaults={"attn_layer_period": 8, "attn_layer_offset": 4}),
    "mamba": Family(32, always("S")),
    "falcon_mamba": Family(32, always("S")),
    "mamba2": Family(64, always("S")),
    "rwkv": Family(32, always("S")),
    "falcon_h1": Family(32, always("S")),
    "bamba": Family(32, bamba),
    "zamba2": Family(54, always("S"), listed="S", lists=BLOCKS),
    "granitemoehybrid": Family(32, always("S"), listed="FS", lists=BLOCKS[::-1]),
    "nemotron_h": Family(
        None, listed="FSP", defaults={"hybrid_override_pattern": "ME*-"}, lists=BLOCKS,
        expand=nemotron,
    ),
    "qwen3_next": Family(48, every(INTERVAL, "S"), None, "FS", {INTERVAL: 4}),
    "qwen3_5_text": Family(32, every(INTERVAL, "S"), None, "FS", {INTERVAL: 4}),
    "minimax": Family(32, lambda c, depth: ("FS" * depth)[:depth], None, "FS"),
    "lfm2": Family(32, lfm2, None, "FK", {"conv_L_cache": 3}),
}  # fmt: skip

NEED_WINDOW = {"ministral", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "cohere2", "olmo3"}
TWO_SIDED = {"gemma3_text": (True,), "gemma4_text": ("all",)}  # use_bidirectional_attention


def amended(name: str, c: Keys, kinds: str) -> str:
    """The letters after what a family does on top of its rule or its list."""
    if name in NEED_WINDOW:  # these fail on a null window even where no layer slides
        c.number("sliding_window")
    if c["use_bidirectional_attention"] in TWO_SIDED.get(name, ()):
        raise ValueError("use_bidirectional_attention makes attention two-sided")
    if name == "jamba" and "layer_types" in c.values:
        raise ValueError("a jamba config with layer_types does not load")
    if name.startswith("qwen") and "W" in kinds and not c.switch("use_sliding_window"):
        raise ValueError("layer_types has sliding layers, but use_sliding_window is off")
    if name == "minimax":
        kinds = kinds.replace("F", uniform(c, 1))
    if name == "gemma4_text":
        kinds = kinds[:-1] + "F"
    if "num_kv_shared_layers" in c.defaults:
        # A shared layer reads the keys of an earlier layer's input, so it adds no reach.
        own = len(kinds) - c.number("num_kv_shared_layers", 0)
        if own <= 0 or set(kinds[:own]) != set(kinds):
            raise ValueError("num_kv_shared_layers leaves a layer with none to take keys from")
        kinds = kinds[:own].ljust(len(kinds), "P")
    return kinds
