"""Keys that a known family's rule passes over, though another engine or its own code may not."""

import re
from collections.abc import Sequence
from typing import Any

from ..core.layers import Causal
from . import signs
from .family_fields import Family
from .keys import Keys
from .rules import RECURRENT
from .unknown_family import BESIDE_A_LIST, WINDOW_KEYS

SIZE_KEYS = (*WINDOW_KEYS, "attention_chunk_size")
SCHEDULE_KEYS = (
    "sliding_window_pattern",
    "_sliding_window_pattern",
    "max_window_layers",
    "_block_types",
    "use_sliding_window",
)
SIGNAL = re.compile(f"{signs.WINDOW_KEY}|{signs.LOOP_KEY}|{signs.SHARED_CACHE_KEY}")
IDLE = re.compile(
    r"mtp|nextn"  # extra heads that draft tokens
    r"|no_repeat|prefill|loss|(train|training|warmup|max|save|eval|logging|accumulation)_steps"
    r"|context_window|dual_chunk|rope|rotary"  # positions, and not masks
    r"|visual|image|video|speech|^(mm|vit)_"
    r"|(heads|dim|norm|bias|scale|scaling|rank|gating|dropout|sink_enabled)$"  # of sliding layers
    r"|^cla_"  # these wait for use_cla
)
STATE_KERNEL = re.compile(r"chunk|recurren(t|ce)_(kernel|mode)|fused_recurrent")


def check_none_signals(name: str, family: Family, c: Keys, masks: Sequence[Causal]) -> None:
    """Refuse a key that is set and signals a window, a loop or a shared cache, unless the rule has
    read it or it is known to change nothing."""
    doubts = []
    for path in signs.sign_keys(c.values):
        *outer, key = path.split(".")
        if outer and not re.search("attn|attention", outer[0]):  # as a vision tower's
            continue
        if not SIGNAL.search(key) or path in c.read or _is_idle(path, family, c, masks):
            continue
        if not _restates(key, c.values.get(path), masks):
            doubts.append(path)
    if doubts:
        raise ValueError(f"{' and '.join(doubts):.200} may change what {name}'s layers read")


def _is_idle(key: str, family: Family, c: Keys, masks: Sequence[Causal]) -> bool:
    # The usual keys of other families get a note. The family's own may be overruled by a list.
    if key in (*SIZE_KEYS, *SCHEDULE_KEYS, *family.window_keys, *family.defaults):
        return True
    if IDLE.search(key) or re.fullmatch(BESIDE_A_LIST, key):
        return True
    has_states = RECURRENT in family.list_allows or any(layer.recurrent for layer in masks)
    if (has_states or "mamba" in key) and STATE_KERNEL.search(key):
        return True
    is_off = c.values.get("use_sliding_window") is False and not any(x.slides for x in masks)
    return is_off and "sliding" in key


def _restates(key: str, value: Any, masks: Sequence[Causal]) -> bool:
    """Whether it says what was read anyway: one loop, the window's size, each layer's window, or
    which layers have one."""
    windows = [layer.extent if layer.slides else 0 for layer in masks]
    if not re.search(signs.WINDOW_KEY, key):
        return bool(re.search(signs.LOOP_KEY, key)) and type(value) is int and value == 1
    if not isinstance(value, list):
        return type(value) is int and {*windows} - {0} == {value}
    each = [0 if size in (None, -1) else size for size in value]
    return each in (windows, [bool(w) for w in windows], [k for k, w in enumerate(windows) if w])
