"""Once a row is known to move with something that it should not: with what, and what that means."""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from ...core.intervals import Bools
from ..inputs import PADDING
from .allowed import Allowed
from .calls import Kernel, Row

Entry = tuple[int, ...]  # a batch row, a head of q or k, and a position


def first_needed(changed: Bools, breaks: Callable[[Bools], bool]) -> Entry:
    """Changing all of these breaks a row. Bisect for one that does so after those before it."""
    entries = np.flatnonzero(changed)
    order = np.arange(changed.size).reshape(changed.shape)
    found = bisect_left(entries[:-1], True, key=lambda last: breaks(changed & (order <= last)))
    return tuple(map(int, np.unravel_index(entries[found], changed.shape)))


def blame_a_key(
    box: Kernel,
    allowed: Allowed,
    row: Row,
    changed: Bools,
    breaks: Callable[[Bools], Bools],
    verb: str,
) -> list[str]:
    """One of the changed keys that this row depends on, and the likely cause."""
    cause, key = _cause(allowed, row, first_needed(changed, lambda some: breaks(some)[row]))
    b, h, query = row
    example = box.query_text(b, query) + verb.format(key)
    return [f"batch row {b}, head {h}: {cause}, e.g. {example}"]


def _cause(allowed: Allowed, row: Row, entry: Entry) -> tuple[str, str]:
    (b, h, query), (key_row, key_head, key) = row, entry
    own_head = allowed.given.key_head(h)
    if (key_row, key_head) != (b, own_head):
        cause = "wrong key head" if key_row == b else "wrong batch row"
        place = f"batch row {key_row}, key head {key_head}"
        expected = f"batch row {b}, key head {own_head}"
        if key_row == b:
            expected += f", as head h reads key head h // {allowed.given.group}"
        return cause, f"key {key} of {place}; expected {expected}"
    if allowed.row((b, h), query)[key]:
        cause = "a weight is made from another key's k"
    elif allowed.ids[b, key] == PADDING:
        cause = "leak from padding or a discarded token through k"
    elif allowed.ids[b, key] != allowed.query_ids[b, query]:
        cause = "leak between segments through k"
    elif key > allowed.positions[b, query]:
        cause = "future leak through k"
    else:
        cause = "leak from masked positions through k"
    return cause, f"key {key}"
