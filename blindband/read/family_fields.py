"""What can be said of a model family, and the stack that follows for one of its configs."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

from ..core.layers import SSM, Causal, Chunk, Conv, Full, Window
from ..core.limits import MAX_DEPTH, whole_number
from . import rules
from .keys import Config, Keys, TwoSided
from .rules import CHUNK, CONV, FULL, POINTWISE, RECURRENT, WINDOW, Kinds, Mixing

DEPTH = "num_hidden_layers"
SHARED = "num_kv_shared_layers"
# With no layer_types, transformers' cache evicts by the first of these that is set.
CACHE_SIZE_KEYS = ("sliding_window", "attention_chunk_size")


@dataclass(frozen=True, kw_only=True)
class Family:
    # How many layers there are
    depth: int | None  # the default; None if the length of the list decides
    depth_keys: tuple[str, ...] = (DEPTH,)  # strongest first, as are all lists of keys

    # The kind of each layer: from a list in the file, if the family follows one, else by its rule
    rule: rules.Rule | None = field(default=rules.all_full)  # None if the list is required
    list_allows: tuple[Mixing, ...] = ()  # empty if the family ignores such a list
    list_keys: tuple[str, ...] = ("layer_types",)
    short_list: Callable[[Keys], rules.LayerList] | None = None  # the list, from a short form
    amend: rules.Amendment | None = None
    shared_layers: int | None = None  # the default, if its last layers can reuse earlier keys
    hybrid: rules.Layers | None = None  # the recurrent layers that have full attention too

    # The size of a window
    window: int | None = None  # the default
    window_keys: tuple[str, ...] = ("sliding_window",)
    window_from: Mapping[str, Callable[[int], int]] = field(default_factory=dict)  # other counts

    # Other keys
    defaults: Config = field(default_factory=dict)
    null_is_absent: tuple[str, ...] = ()
    causal_only_if: Config = field(default_factory=dict)
    two_sided_if: Config = field(default_factory=dict)
    needs_switch: bool = False  # no layer may slide with use_sliding_window off

    # Where its keys are found
    flat_outer_type: str = ""  # a file of this type with no text_config holds them at its top
    with_list_loads_as: str = ""  # the family that a whole file with layer_types becomes

    # What to tell the reader
    note: str = ""
    note_if: Mapping[str, str] = field(default_factory=dict)  # by the key that is set
    cache_obeys: tuple[str, ...] = ()  # of CACHE_SIZE_KEYS; an all-full family's obeys both

    @property
    def all_full(self) -> bool:
        return self.rule is rules.all_full and not self.list_allows

    def keys(self, text: Config) -> Keys:
        sizes = {self.depth_keys[-1]: self.depth, self.window_keys[-1]: self.window}
        defaults = {**sizes, SHARED: self.shared_layers, **self.defaults}
        return Keys(text, defaults, self.null_is_absent)

    def possible_kinds(self) -> set[Mixing]:
        """Those that its list may name, and those that it has by default."""
        by_default = self.kinds(self.keys({})) if self.rule else []
        return {*self.list_allows, *by_default}

    def check_causal(self, name: str, c: Keys) -> None:
        for key, value in self.causal_only_if.items():
            if c[key] != value:
                raise TwoSided(
                    f"{key} is not {json.dumps(value)}: as it stands, {name} is or has an encoder,"
                    " whose attention is two-sided"
                )
        for key, value in self.two_sided_if.items():
            if c[key] == value:
                raise TwoSided(f"{key} makes attention two-sided")

    def kinds(self, c: Keys) -> Kinds:
        """The kind of each layer's own mask or mixing."""
        kinds = self._from_list_or_rule(c)
        if self.needs_switch and WINDOW in kinds and not c.switch("use_sliding_window"):
            raise ValueError("layer_types has sliding layers, but use_sliding_window is off")
        if self.amend:
            kinds = self.amend(c, kinds)
        whole_number("the number of layers", len(kinds), most=MAX_DEPTH)
        return kinds

    def _layer_list(self, c: Keys) -> rules.LayerList | None:
        for key in self.list_keys if self.list_allows else ():
            if c[key] is not None:
                return key, c.items(key)
        return self.short_list(c) if self.short_list else None

    def _from_list_or_rule(self, c: Keys) -> Kinds:
        layer_list, depth_key = self._layer_list(c), c.first(*self.depth_keys)
        if layer_list is None:
            depth = c.number(depth_key, most=MAX_DEPTH)
            if not self.rule:
                raise ValueError("layer_types is null or missing, but this model needs it")
            return self.rule(c, depth)
        key, names = layer_list
        if self.depth is not None and len(names) != c.number(depth_key, most=MAX_DEPTH):
            raise ValueError(f"{key} has {len(names)} layers, but {depth_key} is {c[depth_key]}")
        return rules.kinds_named(key, names, self.list_allows)

    def own_layers(self, c: Keys, kinds: Kinds) -> int:
        """How many layers make their own keys. The rest reuse those of an earlier layer."""
        if self.shared_layers is None:
            return len(kinds)
        own = len(kinds) - c.number(SHARED, 0)
        if own <= 0 or set(kinds[:own]) != set(kinds):
            raise ValueError(f"{SHARED} leaves a layer with none to take keys from")
        return own

    def attend_beside_a_state(self, c: Keys, depth: int) -> Container[int]:
        """In a list, such a layer is called "hybrid"."""
        if layer_list := self._layer_list(c):
            return {k for k, name in enumerate(layer_list[1]) if name == "hybrid"}
        return self.hybrid(c, depth) if self.hybrid else ()

    def size_key(self, c: Keys, kind: Mixing) -> str | None:
        """The key that holds the size of this kind of layer, if it has a size."""
        keys = {WINDOW: c.first(*self.window_keys), CHUNK: "attention_chunk_size"}
        return conv_key(c) if kind is CONV else keys.get(kind)

    def layer(self, c: Keys, kind: Mixing) -> Causal:
        key = self.size_key(c, kind)
        if key is None:
            sizeless: dict[Mixing, Causal] = {FULL: Full(), RECURRENT: SSM(), POINTWISE: Conv(1)}
            return sizeless[kind]
        size = c.number(key)
        if key in self.window_from:
            size = whole_number(f"the window that {key} gives", self.window_from[key](size))
        sized: dict[Mixing, Callable[[int], Causal]] = {WINDOW: Window, CHUNK: Chunk, CONV: Conv}
        return sized[kind](size)


def conv_key(c: Keys) -> str:
    if c["conv_L_cache"]:
        return "conv_L_cache"
    return c.first("conv_kernel", "conv_kernel_size", "conv_L_cache")
