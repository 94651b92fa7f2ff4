"""How many positions to try a model on, and what its config says about longer sequences."""

import re
from collections.abc import Sequence
from typing import Any

from ...core.layers import Layer
from ...core.limits import whole_number
from ...describe import stack_text
from ..length import enough_to_pass

# Positions tried. Each costs a pass.
FEWEST_N, USUAL_N, MOST_UNASKED_N, MOST_N = 4, 48, 300, 1100
MOST_PAST_THE_WINDOW = 18  # enough to wrap a small ring buffer twice
SPARE_ROWS = 2  # that OPT's and BART's tables of positions have before position 0


def length_to_try(model: Any, stack: Sequence[Layer], n: int | None) -> int:
    """Enough to pass every window, and to wrap a ring buffer if that is cheap."""
    most = _table_length(model)
    if n is None:
        wanted = max(USUAL_N, enough_to_pass(stack)[0] + MOST_PAST_THE_WINDOW)
        wanted = wanted if wanted <= MOST_UNASKED_N else USUAL_N  # and it is refused at the end
        return min(wanted, most or wanted)
    n = whole_number("n", n, FEWEST_N, MOST_N)
    if most and n > most:  # trying it would end the process's use of a GPU
        raise ValueError(f"n is {n}, but the model has only {most} positions")
    return n


def refuse_a_short_run(config: Any, stack: Sequence[Layer], n: int) -> None:
    """Too few positions to pass the widest window can show a fault, but not that there is none."""
    enough, widest = enough_to_pass(stack)
    if n < enough:
        raise ValueError(_advice_to_shrink(config, stack, enough, widest))


def _table_length(model: Any) -> int | None:
    """How many positions the model's table of them holds. RoPE, ALiBi and a state have no table."""
    text = model.config.get_text_config()
    most = getattr(text, "max_position_embeddings", getattr(text, "max_target_positions", None))
    if not isinstance(most, int):
        return None
    for name, table in [*model.named_parameters(), *model.named_buffers()]:
        if re.search("pos|wpe", name) and table.ndim == 2 and 0 <= len(table) - most <= SPARE_ROWS:
            owner = model.get_submodule(name.rpartition(".")[0])
            padding = getattr(owner, "padding_idx", None)  # RoBERTa counts from the row after it
            return most if padding is None else min(most, len(table) - padding - 1)
    return None


def _advice_to_shrink(
    config: Any, stack: Sequence[Layer], enough: int, widest: Layer | None
) -> str:
    text = config.get_text_config()
    sizes = {key: x for key, x in text.to_dict().items() if re.search("window|chunk", key)}
    key = next((key for key, x in sizes.items() if widest and x == widest.extent), "sliding_window")
    nested = next((name for name, x in vars(config).items() if x is text), None)
    setting = f"{nested}={{{key!r}: 8}}" if nested else f"{key}=8"
    return (
        f"{stack_text([widest] if widest else stack)} needs n >= {enough:,}, a pass for each. If"
        f" that is too long to try, shrink it: load the model by from_pretrained(name, {setting})"
    )


def rope_lines(config: Any, n: int) -> list[str]:
    """Some kinds of RoPE choose their angles by the length so far, so no cache can be exact."""
    keys = config.get_text_config().to_dict()
    rope = keys.get("rope_parameters") or keys.get("rope_scaling") or {}
    by_layer_type = [x for x in rope.values() if isinstance(x, dict)]
    for settings in by_layer_type or [rope]:
        kind = settings.get("rope_type", settings.get("type"))
        if kind not in ("dynamic", "longrope"):
            continue
        length = keys["max_position_embeddings"]
        if kind == "longrope":
            length = (keys | settings).get("original_max_position_embeddings") or length
        if n >= length:  # at the length itself, it keeps the angles of any longer pass before
            return [
                f"the model's RoPE is {kind}: past {length} positions its angles depend on the"
                " length so far, and cached keys keep the old ones. To check without that, pass"
                f" n={length - 1} or less"
            ]
    return []
