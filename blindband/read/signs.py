"""Signs, in a config's names, keys and values, that a layer may not be plain full attention."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from .keys import Config

DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
NESTING = 3  # levels of nested objects that are searched

# In a key
RECURRENT_KEY = (
    r"^linear_|linear_att|mamba|ssm|kda|delta|rwkv|lightning|hybrid|state_size|d_state|conv(?!ert)"
)
SCHEDULE_KEY = r"pattern|every_n|(attn|attention)_(layer|interval)|layer_group"
LOOP_KEY = r"recurren|recursi|loop|cycles|steps|repeat|passes|iterations|unroll"
WINDOW_KEY = r"window|slid|swa(?!p)|chunk|dilat|local_(att|size|context|block|layer)"
SHARED_CACHE_KEY = (
    r"(kv|cache)_(cache_)?(shar|reus|source)|(shar|reus)[a-z]*_(kv|cache)|(^|_)cla(_|$)|yoco"
    r"|cross_layer"
)
SIGN_KEY = re.compile(
    rf"{RECURRENT_KEY}|{SCHEDULE_KEY}|{LOOP_KEY}|{WINDOW_KEY}|{SHARED_CACHE_KEY}|spars|local|global"
    r"|stride|index_|indexer|bidirectional|prefix_lm|(layers?|blocks?|attn|attention)_types?|cca_"
    r"|sink(?!horn)|meta_tokens|cross_attention_layers|compress|moba|nsa_|mem_len|token_shift"
)
# Keys that may look like a sign, or hold one, and are about something other than mixing positions
OTHER_MATTER = re.compile(
    r"expert|moe|mlp|feed_forward|activation|sparse_step|^rope|quant|token_id|architectures"
    r"|auto_map|task_specific|label|vision|audio|name_or_path|model_type|tokenizer"
)
# Keys that most decoders have, and that say nothing about reach
ORDINARY = re.compile(
    r"(hidden|intermediate|vocab|head|embedding|embed|ffn)_(size|dim)|d_model|n_embd|n_inner"
    r"|(attention|key_value|kv)_heads|^(n|num)_heads?$|_act$|_eps|drop|bias$|^initializer|rotary"
    r"|max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length|^tie_|^use_cache$"
    r"|dtype$|_version$|^output_|^return_dict$|^problem_type$|pretraining_tp|^is_(encoder_)?decoder"
    r"|^use_sliding_window$"
)

# In a name or a value. Short ones count only as words of their own: "gla" is also in "Bangla".
RECURRENT_WORD = (
    r"rwkv|mamba|samba|retnet|retention|hgrn|delta|hyena|lstm|rnn|recurren|linear|lightning|hybrid"
    r"|griffin|hawk|titans|\b(ssm|ssd|gla|gsa|gru|lru|kda|gdn|ttt|abc|based|conv)\b"
)
WINDOW_WORD = r"window|slid|chunk|local|hybrid|\bswa\b"
SIGN_WORD = re.compile(
    rf"{RECURRENT_WORD}|{WINDOW_WORD}|spars|dilat|strided|loop|recursi|diffusion|bidirectional"
    r"|\b(nsa|moba)\b"
)


def words(name: str) -> str:
    """Rwkv6ForCausalLM as "rwkv for causal lm", and gated_deltanet as "gated deltanet"."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def sign_words(name: str) -> list[str]:
    return [found[0] for found in SIGN_WORD.finditer(words(name))]


def _holds_a_sign(value: Any) -> bool:
    parts = value if isinstance(value, list) else [value]
    return any(isinstance(part, str) and sign_words(part) for part in parts)


def sign_keys(config: Config, levels: int = NESTING) -> Iterator[str]:
    """The keys that are set, and that are a sign, hold one, or hold a value for each layer."""
    depths = [config.get(key) for key in DEPTH_KEYS]
    for key, value in config.items():
        key = str(key)
        if not value or value == -1 or OTHER_MATTER.search(key):
            continue
        per_layer = isinstance(value, list) and ("layer" in key or len(value) in depths)
        if per_layer or SIGN_KEY.search(key) or _holds_a_sign(value):
            yield key
        elif isinstance(value, Mapping) and levels:
            yield from (f"{key}.{inner}" for inner in sign_keys(value, levels - 1))


def strange_keys(config: Config) -> list[str]:
    """The keys that are set to something, and that nothing here has a meaning for."""
    keys = [str(key) for key, value in config.items() if value is not None]
    return [key for key in keys if not ORDINARY.search(key) and not OTHER_MATTER.search(key)]
