"""What a layer allows each query of a kernel to read, asked a few keys at a time."""

from collections.abc import Iterator

import numpy as np

from ...core.arrays import Array, host
from ...core.cost import width
from ...core.intervals import Bools, Ints, runs
from ...core.layers import Attention, Mask
from ...core.limits import MAX_MASKED, whole_number
from ...core.tiled_jacobian import TILE
from ..inputs import PADDING, places, segment_ids
from ..length import refuse_if_too_short
from .given import Given, Head

RUNS_AT_EACH_END = 2  # of a query's keys, whose edges are tried; a stride makes thousands
PAIRS_AT_A_TIME = 2**18  # few calls of a Mask's rule, and little memory


class Allowed:
    def __init__(self, given: Given, layer: Attention, segments: Array, lengths: Array) -> None:
        self.given = given
        self.layer = layer
        self.mask = layer if isinstance(layer, Mask) else None
        self._check_fit()
        self.width = given.n if self.mask else width(layer, given.n)  # keys near a tile of queries
        ends = _ends(lengths, given)[:, None]
        ids = segment_ids(segments, given.batch, given.n)
        self.ids: Ints = np.where(np.arange(given.n) < ends, ids, PADDING)  # (batch, keys)
        self.places: Ints = np.array([places(row) for row in self.ids])
        self.positions: Ints = ends - given.queries + np.arange(given.queries)  # (batch, queries)
        own_keys = np.maximum(self.positions, 0)
        query_ids = np.take_along_axis(self.ids, own_keys, axis=1)
        self.query_ids: Ints = np.where(self.positions < 0, PADDING, query_ids)
        self.query_places: Ints = np.take_along_axis(self.places, own_keys, axis=1)
        # These are (batch, heads, queries).
        self.padding: Bools = np.repeat(self.query_ids[:, None] == PADDING, given.heads, axis=1)
        self.keyless: Bools = self._allowed_no_key() & ~self.padding
        self.ignored: Bools = self.padding | self.keyless  # they have no weights to look at

    def refuse_if_too_short(self) -> None:
        what = "the longest segment with a query" if self.ids.any() else "k"
        longest = int(self.query_places.max(where=self.query_ids != PADDING, initial=0)) + 1
        refuse_if_too_short([self.layer], longest, what, self.given.swapped_hint)

    def _check_fit(self) -> None:
        given, mask = self.given, self.mask
        if not mask:
            self.layer.check_context(given.n)
            return
        whole_number("with a Mask, context", given.n, most=MAX_MASKED)
        if mask.shape not in (None, (given.n, given.n), (given.queries, given.n)):
            raise ValueError(
                f"a Mask has shape {mask.shape}, but there are {given.queries} queries and"
                f" {given.n} keys"
            )
        if mask.heads not in (1, given.heads) or mask.batch not in (1, given.batch):
            raise ValueError(
                f"the Mask's batch and heads are not q's, {given.batch} and {given.heads}"
            )

    def pairs(self, head: Head, queries: Ints, keys: Ints) -> Bools:
        """(queries, keys). Each segment counts its positions from 0."""
        b, h = head
        q = self.query_places[b, queries, None]
        k = self.places[b, keys]
        if not self.mask:
            allowed = self.layer.allows(q, k)
        elif self.mask.shape in (None, (self.given.n, self.given.n)):
            allowed = self.mask.head(b, h, q, k)
        else:  # an array with a row for each query is taken as it stands
            allowed = self.mask.head(b, h, queries[:, None], keys)
        own = self.query_ids[b, queries, None] == self.ids[b, keys]
        return allowed & own & (self.ids[b, keys] != PADDING)

    def row(self, head: Head, query: int) -> Bools:
        return self.pairs(head, np.array([query]), np.arange(self.given.n))[0]

    def heads_alike(self) -> Iterator[list[Head]]:
        """The heads, in groups with the same pairs. Only a Mask's differ within a batch row."""
        for b in range(self.given.batch):
            heads = [(b, h) for h in range(self.given.heads)]
            yield from ([head] for head in heads) if self.mask else [heads]

    def by_head(self, queries: Ints, keys: Ints) -> Iterator[tuple[Head, Bools]]:
        """The pairs of each head in turn."""
        for heads in self.heads_alike():
            allowed = self.pairs(heads[0], queries, keys)
            yield from ((head, allowed) for head in heads)

    def tiles(self, queries: Ints) -> Iterator[Ints]:
        """As many queries at a time as can be asked about all the keys near them."""
        step = min(TILE, max(1, PAIRS_AT_A_TIME // self.width))
        return (queries[start : start + step] for start in range(0, len(queries), step))

    def nearby_keys(self, b: int, queries: Ints) -> Ints:
        """All that these queries may read, and perhaps some more."""
        if self.mask:
            return np.arange(self.given.n)
        own = np.unique(self.query_places[b, queries])
        return np.flatnonzero(np.isin(self.places[b], self.layer.keys(own, self.given.n)))

    def _allowed_no_key(self) -> Bools:
        """Only a Mask can leave a query with none."""
        given = self.given
        keyless, keys = np.zeros(given.rows_shape, dtype=bool), np.arange(given.n)
        if self.mask:
            for head in given.every_head:
                for queries in self.tiles(np.arange(given.queries)):
                    keyless[head][queries] = ~self.pairs(head, queries, keys).any(axis=1)
        return keyless

    def key_counts(self) -> Ints:
        """(batch, 1, queries): about how many keys each query reads."""
        return np.minimum(self.query_places[:, None] + 1, self.width)

    def middle_rows(self) -> Bools:
        """(batch, heads, queries): one query of each batch row, in all its heads. It is at an even
        position if it can be, so that it ends no block."""
        rows = np.zeros_like(self.ignored)
        for b in np.flatnonzero(~self.ignored.all(axis=(1, 2))).tolist():
            live = np.flatnonzero(~self.ignored[b].all(axis=0))
            even = live[self.positions[b, live] % 2 == 0]
            rows[b, :, even[len(even) // 2] if len(even) else live[0]] = True
        return rows

    def masked_for(self, rows: Bools) -> Bools:
        """Shaped as k's: the keys that none of these rows in their batch row may read."""
        masked = np.zeros(self.given.keys_shape, dtype=bool)
        masked[rows.any(axis=(1, 2))] = True
        for b, h, query in np.argwhere(rows):
            masked[b] &= ~self.row((b, h), query)
        return masked

    def recent_keys(self) -> Ints:
        """One block of keys: the last that the last query reads."""
        b, h, query = np.argwhere(~self.ignored)[-1]
        return np.flatnonzero(self.row((b, h), query))[-self.given.width :]

    def edge_keys(self) -> Ints:
        """The keys on both sides of each edge of the last query's reach, and some between them."""
        keys = []
        for head in self.given.every_head:
            for query in np.flatnonzero(~self.ignored[head])[-1:]:
                spans = runs(self.row(head, query))
                for lo, hi in [*spans[:RUNS_AT_EACH_END], *spans[-RUNS_AT_EACH_END:]]:
                    keys += [lo - 1, lo, lo + 1, (lo + hi) // 2, hi - 1, hi, hi + 1]
        return np.unique(np.clip(keys, 0, self.given.n - 1))


def _ends(lengths: Array, given: Given) -> Ints:
    """How many keys each batch row holds."""
    if lengths is None:
        return np.full(given.batch, given.n)
    ends = host(lengths)
    if ends.shape != (given.batch,):
        raise ValueError(
            f"lengths has shape {ends.shape}, but needs one number a batch row: ({given.batch},)"
        )
    return np.array([whole_number("each of lengths", x, 0, given.n) for x in ends.tolist()])
