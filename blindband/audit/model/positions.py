"""How many positions to try a model on, and what its config says about longer sequences."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.layers import Layer
from ...core.limits import whole_number
from ...describe import stack_text
from ...read.keys import text_key
from ..plan import edges_of
from ..schedules import PAST_AN_EDGE

FEWEST_N = 4
SHORT_N = 48  # positions that are each changed and cut at. Past them, only the edges are.
BEFORE_A_LONG_RUN = 32  # fewer of them, where calls are needed for edges past those
LEAST_EDGE = 256  # a model is run past this, where pages, buffers and scans' chunks tend to end
WIDEST = 8192  # of the windows that are tried unasked
MOST_N = 2 * WIDEST
SPARE_ROWS = 2  # that OPT's and BART's tables of positions have before position 0
LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "n_positions")
SCAN_CHUNK_KEYS = ("chunk_size", "mamba_chunk_size", "block_size")


class Positions:
    """What a model can take, and the n that the caller asked for, if any."""

    def __init__(self, model: Any, n: int | None) -> None:
        self.config = model.config
        self.most = _most_positions(model)
        self.context = self.most or _context(model.config)
        self.asked = None if n is None else whole_number("n", n, FEWEST_N, MOST_N)
        if self.asked and self.most and self.asked > self.most:  # it would end the use of a GPU
            raise ValueError(f"n is {n}, but the model has only {self.most} positions")

    def short(self, layers: Sequence[Layer]) -> int:
        """For the run in which every position is tried."""
        n = self.long(layers)
        if n <= SHORT_N:
            return n
        return BEFORE_A_LONG_RUN if self.has_far_edges(layers) else SHORT_N

    def has_far_edges(self, layers: Sequence[Layer]) -> bool:
        """Whether some edge is left to the long run."""
        return min(self._past_the_edges(layers), self.long(layers)) > SHORT_N

    def reachable(self, layers: Sequence[Layer]) -> list[Layer]:
        """The bounded layers, but for those as long as the model's context: they have no edge."""
        bounded = [x for x in dict.fromkeys(layers) if x.extent]
        return [x for x in bounded if not self.context or (x.extent or 0) < self.context]

    def long(self, layers: Sequence[Layer]) -> int:
        """Enough to pass every edge that is tried."""
        if self.asked:
            return self.asked
        least = min(LEAST_EDGE + PAST_AN_EDGE, self.context or MOST_N)
        wanted = max(self._past_the_edges(layers), least, SHORT_N)
        return min(wanted, self.most or MOST_N, MOST_N)

    def _past_the_edges(self, layers: Sequence[Layer]) -> int:
        tried = [x for x in self.reachable(layers) if (x.extent or 0) <= WIDEST]
        return max(edges_of(tried), default=0) + PAST_AN_EDGE

    def refuse_too_wide(self, layers: Sequence[Layer]) -> None:
        """Unless n= was given to pass it."""
        widest = max(self.reachable(layers), key=lambda x: x.extent or 0, default=None)
        if (
            not widest
            or (widest.extent or 0) <= WIDEST
            or max(edges_of([widest])) < (self.asked or 0)
        ):
            return
        outer, text = self.config.to_dict(), text_config(self.config).to_dict()
        sizes = {key: x for key, x in text.items() if re.search("window|chunk", key)}
        key = next((key for key, x in sizes.items() if x == widest.extent), "sliding_window")
        nested = text_key(outer)
        setting = f"{nested}={{{key!r}: {WIDEST}}}" if outer.get(nested) else f"{key}={WIDEST}"
        raise ValueError(
            f"{stack_text([widest])} is wider than the {WIDEST:,} keys that are tried, so its edge"
            f" was not reached. Load the model by from_pretrained(name, {setting})"
        )


def text_config(config: Any) -> Any:
    """The text decoder's. The reader looks in llm_config too, which transformers does not."""
    text = getattr(config, text_key(config.to_dict()), None) or config.get_text_config()
    if isinstance(text, Mapping):  # a model's own code may keep it as it was in the file
        return sys.modules["transformers"].PretrainedConfig(**text)
    return text


def scan_chunk_size(config: Any, layers: Sequence[Layer]) -> int | None:
    """The size of the chunks that a recurrent layer scans one after another, if it is given."""
    return _first_size(config, SCAN_CHUNK_KEYS) if any(x.recurrent for x in layers) else None


def _context(config: Any) -> int | None:
    """The length that the model was made for. Some configs give it under another name."""
    return _first_size(config, LENGTH_KEYS)


def _first_size(config: Any, keys: Sequence[str]) -> int | None:
    text = text_config(config)
    given = (getattr(text, key, None) for key in keys)
    return next((x for x in given if isinstance(x, int) and x > 0), None)


def _most_positions(model: Any) -> int | None:
    """How many positions the model's table of them holds. RoPE and a state have no table."""
    if not (most := _context(model.config)):
        return None
    if text_config(model.config).model_type == "mpt":  # it makes its table of biases in each call
        return most
    for name, table in [*model.named_parameters(), *model.named_buffers()]:
        if re.search("pos|wpe", name) and table.ndim == 2 and 0 <= len(table) - most <= SPARE_ROWS:
            owner = model.get_submodule(name.rpartition(".")[0])
            padding = getattr(owner, "padding_idx", None)  # RoBERTa counts from the row after it
            return most if padding is None else min(most, len(table) - padding - 1)
    return None


def rope_lines(config: Any, n: int) -> list[str]:
    """Some kinds of RoPE choose their angles by the length so far, so no cache can be exact."""
    keys = text_config(config).to_dict()
    rope = keys.get("rope_parameters") or keys.get("rope_scaling") or {}
    by_layer_type = [x for x in rope.values() if isinstance(x, dict)]
    for settings in by_layer_type or [rope]:
        kind = settings.get("rope_type", settings.get("type"))
        if kind not in ("dynamic", "longrope"):
            continue
        length = _context(config)
        if kind == "longrope":
            length = (keys | settings).get("original_max_position_embeddings") or length
        if length and n >= length:  # at the length itself, it keeps those of any longer pass before
            return [
                f"the model's RoPE is {kind}: past {length} positions its angles depend on the"
                " length so far, and cached keys keep the old ones. To check without that, pass"
                f" n={length - 1} or less"
            ]
    return []
