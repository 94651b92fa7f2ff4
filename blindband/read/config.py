"""A Hugging Face config.json, read into a stack: by its family's rule, or not at all."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..core.layers import MAX_DEPTH, SSM, Causal, Chunk, Conv, Full, Window
from .families import FAMILIES, Family, Keys, amended, letters

Config = Mapping[str, Any]
MAX_BYTES = 2**24
CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "context_length")
DEPTH_KEYS = ("n_layer", "n_layers", "num_layers", "num_hidden_layers")
SIZE_KEYS = ["sliding_window", "sliding_window_size", "window_size", "attention_window_size"]
SIZE_KEYS += ["attention_chunk_size"]
SCHEDULE_KEYS = ["sliding_window_pattern", "_sliding_window_pattern", "max_window_layers"]
SCHEDULE_KEYS += ["_block_types", "use_sliding_window"]

# In an unknown family: keys that hint at limited attention, and keys that only seem to.
SIGN = re.compile(
    r"window|slid|swa|chunk|spars|local|global|dilat|stride|index_topk|bidirectional|prefix_lm"
    r"|pattern|every_n|(layers?|blocks?|attn|attention)_types?|(attn|attention)_(layer|interval)"
)
HARMLESS = re.compile(
    r"expert|moe|mlp|feed_forward|activation|sparse_step|^rope|quant|token_id|architectures"
    r"|auto_map|task_specific|label|vision|audio"
)
ENCODER = re.compile(r"bert|electra|^vit|clip$|siglip|type_vocab_size|mask_token_id|image_size")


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
    config, notes = load(source), list[str]()
    try:
        name, text = _text_model(config, notes)
        if name not in FAMILIES:
            _check_ordinary(name, config, text)
            notes.append(f"{name} is not a known family: assumed all-to-all in every layer")
        stack = _stack(name, text, notes)
    except ValueError as error:
        raise ValueError(f"{error}; describe the layers with --stack instead") from None
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return stack


def _text_model(config: Config, notes: list[str]) -> tuple[str, Config]:
    """The text decoder's family and keys."""
    name, text = config.get("model_type"), config.get("text_config")
    if not isinstance(name, str) or not name:
        raise ValueError("the file has no model_type, so it is not a transformers model config")
    if not isinstance(text, Mapping | None):
        raise ValueError("text_config must be an object")
    known = f"{name}_text" in FAMILIES
    if known or (text and name not in FAMILIES):
        text = text or {}
        name = f"{name}_text" if known else str(text.get("model_type", name))
        if not known:
            notes.append("read text_config alone: assumed that the model around it keeps its masks")
        for key in SIZE_KEYS + SCHEDULE_KEYS:
            if config.get(key) not in (None, text.get(key)):
                notes.append(f"{key} outside text_config is ignored")
    else:
        text = config
    for part in (config, text):
        if part.get("is_encoder_decoder"):
            raise ValueError(f"is_encoder_decoder is set: {name} is not a decoder-only model")
        if part.get("is_causal") not in (None, True):
            raise ValueError("is_causal is not true, so attention is two-sided")
        if re.search("window|chunk|skip", str(part.get("per_layer_config"))):
            raise ValueError("per_layer_config changes what single layers read")
    return "ministral" if name == "mistral" and "layer_types" in text else name, text


def _check_ordinary(name: str, config: Config, text: Config) -> None:
    """Refuse an unknown family, unless it looks like a decoder with full attention throughout."""
    classes = " ".join(map(str, Keys(config, {}).items("architectures")))
    decoder = "ForCausalLM|LMHead" + ("" if text is config else "|ForConditionalGeneration")
    if classes and not re.search(decoder, classes):
        raise ValueError(f"architectures is {classes:.60}: an encoder, or no causal language model")
    if not classes and any(ENCODER.search(str(word)) for word in (name, *text)):
        raise ValueError(f"model_type {name} looks like an encoder, whose attention is two-sided")
    if sign := next(_signs(text), None):
        raise ValueError(f"{name} is not a known family, and its {sign} may limit attention")


def _signs(config: Config, levels: int = 3) -> Iterator[str]:
    depths = [config.get(key) for key in DEPTH_KEYS]
    for key, value in config.items():
        if not value or HARMLESS.search(key := str(key)):
            continue
        per_layer = isinstance(value, list) and ("layer" in key or len(value) in depths)
        if per_layer or SIGN.search(key):
            yield key
        elif isinstance(value, Mapping) and levels:
            yield from (f"{key}.{inner}" for inner in _signs(value, levels - 1))


def _stack(name: str, text: Config, notes: list[str]) -> list[Causal]:
    family = FAMILIES.get(name) or Family(None, depth_key=Keys(text, {}).first(*DEPTH_KEYS))
    window_key = Keys(text, {}).first(*family.window_keys)
    c = Keys(text, {family.depth_key: family.depth, window_key: family.window, **family.defaults})
    kinds = amended(name, c, _kinds(family, c))
    sized = {"W": window_key, "C": "attention_chunk_size", "K": "conv_L_cache"}
    sizes = {letter: c.number(key) for letter, key in sized.items() if letter in kinds}
    layers: dict[str, Causal] = {"F": Full(), "S": SSM(), "P": Conv(1)}
    layers |= {x: {"W": Window, "C": Chunk, "K": Conv}[x](size) for x, size in sizes.items()}

    cache = ", though transformers' cache may act on it" if name == "llama" else ""
    for key in _ignored(c, "W" in kinds, [None, *sizes.values()]):
        notes.append(f"{key} is ignored: this {name} model's forward pass does not use it{cache}")
    if name == "gemma2" and c["use_bidirectional_attention"]:
        notes.append("use_bidirectional_attention is ignored, as it is under eager attention")
    return [layers[letter] for letter in kinds]


def _kinds(family: Family, c: Keys) -> str:
    """A letter for each layer: from the file's list if the family honours one, else by its rule."""
    key = next((key for key in family.lists if family.listed and c[key] is not None), None)
    listed = (key, c.items(key)) if key else family.expand and family.expand(c)
    if listed and family.depth is None:
        return letters(*listed, family.listed)
    depth_key = c.first("num_hidden_layers", family.depth_key)
    depth = c.number(depth_key, most=MAX_DEPTH)
    if not listed:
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
