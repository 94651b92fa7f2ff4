"""The mask: at k = 0, a weight is zero exactly where the layer does not allow its key."""

from dataclasses import replace

import numpy as np

from ...core.intervals import Bools, Floats, Ints
from ..messages import READS, behaviour_lines, fault_lines
from ..pairs import Expected, Found
from ..precision import BFLOAT16, ROUNDINGS
from .allowed import Allowed
from .bias import Bias
from .calls import Kernel, first_index, rows_text
from .given import Given, Head
from .noise import Sample

LEAST_DESCRIBED = 2**18  # pairs that a message may look at, however small q is


class Zeros:
    """For each row: its largest weight on a masked key, and its nearest allowed key with none."""

    def __init__(self, box: Kernel, allowed: Allowed, bias: Bias) -> None:
        self.box = box
        self.allowed = allowed
        self.bias = bias
        self.largest_extra = np.zeros(box.ignored.shape)
        self.nearest_missing = np.full(self.largest_extra.shape, np.inf)
        self.missing = 0

    def add(self, head: Head, weights: Floats, allowed: Bools, distance: Ints) -> None:
        if np.array_equal(weights != 0, allowed):
            return
        extra = np.abs(weights).max(axis=1, where=~allowed, initial=0)
        self.largest_extra[head] = np.maximum(self.largest_extra[head], extra)
        missing = allowed & (weights == 0)
        nearest = np.where(missing, distance, np.inf).min(axis=1)
        self.nearest_missing[head] = np.minimum(self.nearest_missing[head], nearest)
        self.missing += int(missing.sum())

    def caveats(self) -> list[str]:
        """The differences that `faults` excuses."""
        caveats = []
        if self.missing:
            caveats.append(
                f"a bias took {self.missing:,} far weights to zero, or their float type did, so the"
                " far edge is unchecked: try the kernel without the bias too"
            )
        if largest := self.largest_extra.max():
            place = self.box.row_text(first_index(self.largest_extra == largest))
            caveats.append(
                f"masked keys get weights of up to {largest:.1e}, e.g. in {place}. That could be"
                " rounding, or a leak"
            )
        return caveats

    def faults(self) -> list[str]:
        """How many heads are wrong, and the first of them in full.

        Rounding excuses a weight that is far below any allowed one, and a zero where the weights
        were about to underflow.
        """
        box, bias, keys = self.box, self.bias, self.bias.keys
        faint = (
            ROUNDINGS
            * min(bias.precision.eps, BFLOAT16.eps)
            * np.minimum(bias.least, 1 / box.given.n)
        )
        horizons = np.reshape([bias.horizons(head) for head in box.given.every_head], faint.shape)
        wrong_rows = (self.largest_extra > faint) | (self.nearest_missing < horizons)
        wrong_heads = np.argwhere(wrong_rows.any(axis=2))
        if not len(wrong_heads):
            return []
        b, h = map(int, wrong_heads[0])
        queries = _queries_to_describe(box.given, keys, wrong_rows[b, h], ~box.ignored[b, h])
        title = f"batch row {b}, head {h}"
        if len(wrong_heads) > 1:
            title += f" (and {len(wrong_heads) - 1} more of {box.given.batch * box.given.heads})"
        if len(queries) < (~box.ignored[b, h]).sum():
            title += f", in {len(queries):,} of its queries"
        return [f"{title}:", *self._describe((b, h), queries, horizons[b, h])]

    def _describe(self, head: Head, queries: Ints, horizons: Floats) -> list[str]:
        """Read that head again, and keep its weights this time."""
        allowed, box, keys, (b, h) = self.allowed, self.box, self.bias.keys, head
        parts, all_alike = [], True
        for block in box.given.blocks(keys):
            weights = box.weights(0.0, 0.0, block)[b][:, queries]
            all_alike &= bool(((weights != 0) == (weights[0] != 0)).all())
            parts.append(weights[h].copy())
        sizes, rows = np.hstack(parts), allowed.positions[b, queries]
        expected = Expected(rows, keys, allowed.ids[b], allowed.pairs(head, queries, keys))
        near = np.abs(rows[:, None] - keys) < horizons[queries, None]
        found = Found(expected, sizes, cut=expected.pairs & (sizes == 0) & near)
        if not found.wrong:
            raise ValueError("the kernel is not repeatable: its zeros change from call to call")
        if box.given.swapped_hint and not found.seen[rows[:, None] != keys].any():
            raise ValueError(f"each position reads only itself{box.given.swapped_hint}")

        lines = fault_lines(found, READS, first_row=int(allowed.positions[b, 0]))
        lines += behaviour_lines(found, [allowed.layer])
        if h and all_alike:
            lines.append("every head has the pattern of head 0")
        if rows[0] != queries[0] and np.array_equal(
            found.seen, allowed.layer.allows(queries[:, None], keys)
        ):
            lines.append("the mask is aligned top-left, but the queries are the last positions")
        return lines


def keyless_faults(box: Kernel, allowed: Allowed, sample: Sample) -> list[str]:
    """A query that a Mask allows no key has no weights, so its output is 0."""
    if not allowed.keyless.any():
        return []
    outputs = replace(box, ignored=~allowed.keyless)(*sample)
    if not (wrong := (outputs != 0).any(axis=3)).any():
        return []
    queries = np.arange(box.given.queries)
    return [
        f"a query that may read no key must give 0, but these do not: {rows_text(wrong, queries)}",
        "if they are padding, say so with segments=",
    ]


def _queries_to_describe(given: Given, keys: Ints, wrong: Bools, live: Bools) -> Ints:
    """All of them; or, if their weights would outgrow q, some wrong ones and some of any kind."""
    budget = max(LEAST_DESCRIBED, given.batch * given.heads * given.queries * given.key_width // 4)
    most = max(2, budget // len(keys))
    if live.sum() <= most:
        return np.flatnonzero(live)
    samples = []
    for queries in map(np.flatnonzero, (wrong, live)):
        samples.append(queries[np.linspace(len(queries) - 1, 0, most // 2).astype(int)])
    return np.union1d(*samples)
