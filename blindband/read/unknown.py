"""A family with no rule of its own: read by its layer_types, assumed all-full, or refused."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .families import DEPTH, NEED_LIST, Family
from .rules import Keys, always

Config = Mapping[str, Any]
DEPTH_KEYS = (DEPTH, "n_layer", "n_layers", "num_layers")
WINDOW_KEYS = ("sliding_window_size", "window_size", "attention_window_size", "sliding_window")

# Keys that hint at something other than full attention, and keys that only seem to.
RECURRENT = (
    r"^linear_|linear_att|mamba|ssm|kda|delta|rwkv|lightning|hybrid|state_size|d_state|conv(?!ert)"
)
SCHEDULE = r"pattern|every_n|(attn|attention)_(layer|interval)|layer_group|max_window_layers"
SIGN = re.compile(
    rf"{RECURRENT}|{SCHEDULE}|window|slid|swa|chunk|spars|local|global|dilat|stride|index_|indexer"
    r"|bidirectional|prefix_lm|(layers?|blocks?|attn|attention)_types?|cca_|recurren|loop|cycles"
    r"|sink(?!horn)|meta_tokens|kv_shar|shared_kv|cross_attention_layers|compress|moba|nsa_|mem_len"
    r"|token_shift"
)
HARMLESS = re.compile(
    r"expert|moe|mlp|feed_forward|activation|sparse_step|^rope|quant|token_id|architectures"
    r"|auto_map|task_specific|label|vision|audio"
)
ENCODER = re.compile(r"bert|electra|^vit|clip$|siglip|type_vocab_size|mask_token_id|image_size")


def signs(config: Config, levels: int = 3) -> Iterator[str]:
    depths = [config.get(key) for key in DEPTH_KEYS]
    for key, value in config.items():
        if not value or value == -1 or HARMLESS.search(key := str(key)):
            continue
        per_layer = isinstance(value, list) and ("layer" in key or len(value) in depths)
        if per_layer or SIGN.search(key):
            yield key
        elif isinstance(value, Mapping) and levels:
            yield from (f"{key}.{inner}" for inner in signs(value, levels - 1))


def guessed(name: str, config: Config, text: Config) -> tuple[Family, str]:
    """A rule for this file, and what it assumes. Any sign that it leaves unexplained is refused."""
    _check_decoder(name, config, text)
    c = Keys(text, {})
    size = next((key for key in WINDOW_KEYS if text.get(key)), WINDOW_KEYS[-1])
    if not (listed := c.items("layer_types")):
        if name in NEED_LIST.split():
            raise ValueError(f"{name} is not all-full by default, and the file has no layer_types")
        rule, explained, assumed = always("F"), "$^", "assumed all-to-all in every layer"
    else:
        sizes = [key for key in WINDOW_KEYS if text.get(key) == text.get(size)]
        explained = "|".join([*(f"^{key}$" for key in sizes), SCHEDULE, "^layer_types$"])
        explained += "|^use_sliding_window$|^attention_chunk_size$|head|theta|sink_(bias|logit)"
        if any(kind in listed for kind in ("linear_attention", "mamba")):
            explained += f"|{RECURRENT}|^chunk_size$"
        explained += f"|^{conv_key(c)}$|conv_(bias|dim)" * ("conv" in listed)
        if "sliding_attention" in listed and text.get("use_sliding_window") is False:
            raise ValueError("layer_types has sliding layers, but use_sliding_window is off")
        rule, assumed = None, "assumed that layer_types means what it does in other families"
    for sign in signs(text):
        if not re.search(explained, sign):
            raise ValueError(f"{name} is not a known family, and its {sign} may change its reach")
    depth = c.first(*DEPTH_KEYS, DEPTH)
    family = Family(
        len(listed) or None, rule, None, "FWCSK", depth_keys=(depth,), window_keys=(size,)
    )
    return family, f"{name} is not a known family: {assumed}"


def conv_key(c: Keys) -> str:
    return (
        "conv_L_cache"
        if c["conv_L_cache"]
        else c.first("conv_kernel", "conv_kernel_size", "conv_L_cache")
    )


def _check_decoder(name: str, config: Config, text: Config) -> None:
    classes = " ".join(map(str, Keys(config, {}).items("architectures")))
    decoder = "ForCausalLM|LMHead" + ("" if text is config else "|ForConditionalGeneration")
    if classes and not re.search(decoder, classes):
        raise ValueError(f"architectures is {classes:.60}: an encoder, or no causal language model")
    if not classes and any(ENCODER.search(str(word)) for word in (name, *text)):
        raise ValueError(f"model_type {name} looks like an encoder, whose attention is two-sided")
    if text.get("is_decoder") is False and any(ENCODER.search(str(x)) for x in (name, *text)):
        raise ValueError(f"is_decoder is false, and {name} looks like an encoder: two-sided")
