"""A Hugging Face config.json, read into a stack: by its family's rule, or not at all."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.layers import MAX_DEPTH, SSM, Causal, Chunk, Conv, Full, Window, whole
from .families import ALL_FULL, FAMILIES, NEED_LIST, REFUSED, Family, amended, window
from .rules import Keys, letters
from .unknown import WINDOW_KEYS, Config, conv_key, guessed, signs

MAX_BYTES = 2**24
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
SIZE_KEYS = [*WINDOW_KEYS, "attention_chunk_size"]
SCHEDULE_KEYS = ["sliding_window_pattern", "_sliding_window_pattern", "max_window_layers"]
SCHEDULE_KEYS += ["_block_types", "use_sliding_window"]
WHY_NOT = {name: why for why, names in REFUSED.items() for name in names.split()}
# transformers' own all-full classes ignore these, but the code that comes with such a file may not.
REMOTE = re.compile(r"index_topk|bidirectional|prefix_lm|sparse_att|attn_config\.sliding_window")


@dataclass(frozen=True)
class Reading:
    stack: list[Causal]
    assumed: str = ""  # for a family with no rule of its own, what was taken on trust
    unpriced: bool = False  # some layers attend, though they are read as ssm or conv


def load(source: str | os.PathLike[str] | Config) -> Config:
    """The JSON object in a file, or in a folder's config.json."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a config is a path or a dict, not {source!r:.40}")
    path = Path(os.path.expanduser(source))
    try:
        path = path / "config.json" if path.is_dir() else path
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MB, too large for a config.json")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no JSON object with a model_type; use --stack")
    return config


def max_context(config: Config) -> int | None:
    """The context length that the file advertises, if it does."""
    for part in (config.get("text_config") or {}, config):
        for key in CONTEXT_KEYS:
            if part.get(key) is not None:
                return Keys(part, {}).number(key)
    return None


def from_config(source: str | os.PathLike[str] | Config) -> list[Causal]:
    """The stack of a config.json, its folder or its dict. Assumptions come as warnings."""
    return read(load(source)).stack


def read(config: Config) -> Reading:
    notes = list[str]()
    try:
        name, text = _text_model(config, notes)
        family, assumed = (FAMILIES[name], "") if name in FAMILIES else guessed(name, config, text)
        stack = _stack(name, family, text, notes)
    except ValueError as error:
        raise ValueError(f"{error}; describe the layers with --stack instead") from None
    for note in filter(None, [assumed, *notes]):
        warnings.warn(note, stacklevel=3)
    shared = "num_kv_shared_layers" in family.defaults and Conv(1) in stack
    return Reading(stack, assumed, shared or name in ("falcon_h1", "zamba", "zamba2"))


def _text_model(config: Config, notes: list[str]) -> tuple[str, Config]:
    """The text decoder's family and keys."""
    name, text = config.get("model_type"), config.get("text_config")
    if not isinstance(name, str) or not name:
        raise ValueError("the file has no model_type, so it is not a transformers model config")
    if not isinstance(text, Mapping | None):
        raise ValueError("text_config must be an object")
    outer, named = name, {*FAMILIES, *WHY_NOT, *NEED_LIST.split()}
    known = next((x for x in (f"{name}_text", f"{name}_text_model") if x in named), None)
    if not text and name in ("qwen2_vl", "qwen2_5_vl"):  # with no text_config, outer keys count
        name, text = f"{name}_text", config
    elif known or (text and name not in FAMILIES):
        text = text or {}
        name = known or str(text.get("model_type", name))
        if not known:
            notes.append("read text_config alone: assumed that the model around it keeps its masks")
        for key in SIZE_KEYS + SCHEDULE_KEYS:
            if config.get(key) not in (None, text.get(key)):
                notes.append(f"{key} outside text_config is ignored")
    else:
        text = config
    for kind in (outer, name):
        if kind in WHY_NOT:
            raise ValueError(f"model_type {kind} {WHY_NOT[kind]}")
    for part in (config, text):
        if part.get("is_encoder_decoder"):
            raise ValueError(f"is_encoder_decoder is set: {name} is not a decoder-only model")
        if part.get("is_causal") not in (None, True):
            raise ValueError("is_causal is not true, so attention is two-sided")
        if re.search("window|chunk|skip", str(part.get("per_layer_config"))):
            raise ValueError("per_layer_config changes what single layers read")
    return "ministral" if name == "mistral" and "layer_types" in text else name, text


def _stack(name: str, family: Family, text: Config, notes: list[str]) -> list[Causal]:
    for key, value in family.needs.items():
        if text.get(key) != value:
            raise ValueError(
                f"{key} is not {json.dumps(value)}: as it stands, {name} is or has an encoder,"
                " whose attention is two-sided"
            )
    if name in ALL_FULL and (sign := next(filter(REMOTE.search, signs(text)), None)):
        raise ValueError(f"{sign} is set, which may change what {name}'s layers read")
    defaults = {family.depth_keys[-1]: family.depth, family.window_keys[-1]: family.window}
    c = Keys(text, {**defaults, **family.defaults})
    kinds = amended(name, c, _kinds(family, c))
    whole("the number of layers", len(kinds), most=MAX_DEPTH)
    sized = {"W": c.first(*family.window_keys), "C": "attention_chunk_size", "K": conv_key(c)}
    sizes = {letter: window(name, c, key) for letter, key in sized.items() if letter in kinds}
    layers: dict[str, Causal] = {"F": Full(), "S": SSM(), "P": Conv(1)}
    layers |= {x: {"W": Window, "C": Chunk, "K": Conv}[x](size) for x, size in sizes.items()}

    why = ", though transformers' cache may act on it" if name == "llama" else ""
    if "max_window_layers" in family.defaults and "W" not in kinds:
        why = ", unless use_sliding_window is on and max_window_layers leaves layers to slide"
    for key in _ignored(c, "W" in kinds, [None, *(c[sized[letter]] for letter in sizes)]):
        notes.append(f"{key} is ignored: this {name} model's forward pass does not use it{why}")
    if name == "gemma2" and c["use_bidirectional_attention"]:
        notes.append("use_bidirectional_attention is ignored, as it is under eager attention")
    if name == "diffusion_gemma_text":
        notes.append("this is the pass over the prompt; the canvas being denoised is two-sided")
    return [layers[letter] for letter in kinds]


def _kinds(family: Family, c: Keys) -> str:
    """A letter for each layer: from the file's list if the family honours one, else by its rule."""
    key = next((key for key in family.lists if family.listed and c[key] is not None), None)
    listed = (key, c.items(key)) if key else family.expand and family.expand(c)
    if listed and family.depth is None:
        return letters(*listed, family.listed)
    depth_key = c.first(*family.depth_keys)
    depth = c.number(depth_key, most=MAX_DEPTH)
    if not listed:
        if not family.rule:
            raise ValueError("layer_types is null or missing, but this model needs it")
        return family.rule(c, depth)
    if len(listed[1]) != depth:
        raise ValueError(f"{listed[0]} has {len(listed[1])} layers, but {depth_key} is {depth}")
    return letters(*listed, family.listed)


def _ignored(c: Keys, slides: bool, sizes: list[int | None]) -> Iterator[str]:
    """The keys that look as if they shaped the stack, and do not."""
    yield from (key for key in SIZE_KEYS if c.values.get(key) not in sizes)
    listed = c.values.get("layer_types") is not None
    if listed and "layer_types" not in c.read:
        yield "layer_types"
    elif listed or not slides:
        return
    for key in SCHEDULE_KEYS:
        value = c.values.get(key)
        agrees = value is True or (key[0] == "_" and value == c.values.get(key[1:]))
        if value is not None and key not in c.read and not agrees:
            yield key
