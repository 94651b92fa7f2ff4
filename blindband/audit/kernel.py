"""Hold an attention kernel against a layer, in every batch row and head."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache

import numpy as np

from ..core.arrays import Array, finfo, host
from ..core.intervals import Bools, Floats, Ints, runs
from ..core.layers import Attention, Mask, checked
from ..read.text import intervals, show
from . import faults
from .weights import Function, Kernel

Meant = Callable[[int, int], Bools]  # for a batch row and a head: (queries, keys)


def assert_kernel(
    kernel: Function,
    q: Array,
    k: Array,
    v: Array,
    layer: Attention | Sequence[Attention],
    *,
    segments: Array = None,
    inputs: Iterable[int] | None = None,
) -> None:
    """Raise an AssertionError that names the fault, unless each head reads what the layer does."""
    __tracebackhide__ = True
    box = Kernel(kernel, q, k, v)
    one = layer[0] if isinstance(layer, list | tuple) and len(layer) == 1 else layer
    if not isinstance(one, Attention):
        raise ValueError("a kernel is one Window, Full, Chunk or Mask; assert_reach takes stacks")
    ids, cols = faults.segment_ids(segments, box.batch, box.n), box.keys(inputs)
    meant = _meant(one, ids, box)
    live = np.array([meant(b, h).any(axis=1) for b, h in np.ndindex(box.batch, box.heads)])
    if not live.any():
        raise ValueError("every query is padding or allowed no key, so there is nothing to check")

    real = Real(box, live.reshape(q.shape[:3]))
    weights = box.weights(cols)
    np.copyto(weights, 0, where=~real.live[..., None])
    if not np.isfinite(weights.sum() + real.base.sum()):
        raise ValueError("the kernel returned NaN or infinity, for a query that is not padding")
    if not np.array_equal(real.output(*real.values), real.base):
        raise ValueError("the kernel is not repeatable: turn off dropout, and reset any cache")
    lines = _pattern(box, weights, meant, cols, ids, one)
    if lines and box.swapped and not weights[..., box.rows[:, None] != cols].any():
        raise ValueError(f"each position reads only itself{box.swapped}")
    lines = lines or _twice(weights, cols, box.eps) or real.slots(meant) or real.leaks(meant)
    if lines:
        raise AssertionError("\n  ".join([f"the kernel does not behave as {show([one])}", *lines]))
    if faults.sized([one]) and (meant(0, 0)[:, cols] == (box.rows[:, None] >= cols)).all():
        warnings.warn(faults.NOTHING_BLIND, stacklevel=2)


def _meant(layer: Attention, ids: Ints, box: Kernel) -> Meant:
    """What the layer allows within each segment, once it is known to fit these arrays."""
    checked([layer], box.n, -1, batched=True)
    local = [faults.places(row) for row in ids]
    try:
        longest = "the longest segment" if ids.any() else "k"
        faults.hidden([layer], int(np.max(local)) + 1, longest)
    except ValueError as error:
        raise ValueError(f"{error}{box.swapped}") from None
    if isinstance(layer, Mask) and (
        layer.heads not in (1, box.heads) or layer.batch not in (1, box.batch)
    ):
        raise ValueError(f"the Mask's batch and heads are not q's, {box.batch} and {box.heads}")

    @lru_cache(maxsize=1)
    def meant(b: int, h: int) -> Bools:
        q, k = local[b][box.rows, None], local[b]
        allowed = layer.head(b, h, q, k) if isinstance(layer, Mask) else layer.allows(q, k)
        own: Bools = (ids[b, box.rows, None] == ids[b]) & (ids[b] >= 0)
        return allowed & own

    return meant if isinstance(layer, Mask) else lambda b, h: meant(b, 0)


def _faded(weights: Floats, distance: Ints, floor: float) -> Bools:
    """Where a bias that falls with distance, such as ALiBi, must have taken a weight to zero."""
    near, far = weights.argmax(), np.where(weights > 0, distance, -1).argmax()
    (top, last), (start, end) = weights.flat[[near, far]], distance.flat[[near, far]]
    if end <= start or last <= 0:
        return np.zeros(weights.shape, dtype=bool)
    slope = (np.log(top) - np.log(last)) / (end - start)
    faded: Bools = np.log(last) - slope * (distance - end) < np.log(floor)
    return faded


def _pattern(
    box: Kernel, weights: Floats, meant: Meant, cols: Ints, ids: Ints, layer: Attention
) -> list[str]:
    """The heads whose zeros are in the wrong places, and the first of them in full."""
    limits, wrong, lines, faint = finfo(box.templates[2]), list[tuple[int, int]](), list[str](), 0
    floor = max(16 * float(limits.tiny) * float(limits.eps), 1e-35)
    for b, h in np.ndindex(box.batch, box.heads):
        head, expected = weights[b, h], meant(b, h).take(cols, axis=1)
        if np.array_equal(seen := head != 0, expected):
            continue
        cut = expected & ~seen & ~_faded(head, np.abs(box.rows[:, None] - cols), floor)
        if not cut.any() and not (seen & ~expected).any():
            faint += int((expected & ~seen).sum())
            continue
        wrong.append((b, h))
        if not lines:
            lines = faults.named(head, seen, expected, cut, cols, ids[b], faults.READS)
            lines += faults.behaviour(seen, expected, cols, ids[b], [layer])
            if h and all(np.array_equal(x != 0, weights[b, 0] != 0) for x in weights[b]):
                lines.append("every head has the pattern of head 0")
            first = np.arange(box.queries)[:, None]
            if box.queries < box.n and np.array_equal(seen, layer.allows(first, cols)):
                lines.append("the mask is aligned top-left, but the queries are the last positions")
    if not wrong:
        if faint:
            unchecked = f"a bias took {faint:,} far weights to zero, so the far edge is unchecked"
            warnings.warn(f"{unchecked}: try the kernel without it too", stacklevel=3)
        return []
    (b, h), others = wrong[0], len(wrong) - 1
    more = f" (and {others} more of {box.batch * box.heads})" * bool(others)
    return [f"batch row {b}, head {h}{more}:", *lines]


def _twice(weights: Floats, cols: Ints, eps: float) -> list[str]:
    """With no bias a row's weights are equal, and one that is just double is counted twice."""
    found, slack = list[str](), max(3 * eps, 1e-4)
    for b, h in np.ndindex(weights.shape[:2]):
        head = weights[b, h]
        least = head.min(axis=1, where=head > 0, initial=np.inf, keepdims=True)
        if not (more := head > least * (1 + slack)).any():
            continue
        if (more & (np.abs(head - 2 * least) > 2 * least * slack)).any():
            return []  # a bias
        i, c = np.argwhere(more)[0]
        found = found or [
            f"batch row {b}, head {h}: a key is counted twice in rows"
            f" {intervals(runs(more.any(axis=1)))}, e.g. query {i} reads key {cols[c]} twice"
        ]
    return found


class Real:
    """What q = k = 0 cannot show: change part of the real q and k, and see which outputs move."""

    def __init__(self, box: Kernel, live: Bools) -> None:
        self.box, self.live, rng = box, live, np.random.default_rng(0)
        self.noise = [rng.standard_normal(x.shape, np.float32) for x in box.templates]
        q, k = map(host, box.templates[:2])  # if these are placeholders, nothing could move
        self.values = [
            q if q.any() else self.noise[0],
            k if k.any() else self.noise[1],
            self.noise[2],
        ]
        self.base = self.output(*self.values)

    def output(self, *values: Floats) -> Floats:
        return np.where(self.live[..., None], self.box(*values), 0)

    def moved(self, *values: Floats) -> Bools:
        """By more than rounding: a softmax may take its maximum over masked keys too."""
        move = np.abs(self.output(*values) - self.base).max(axis=3)
        still: Bools = move <= self.box.eps**0.75 * np.abs(self.base).max(axis=3)
        return ~still

    def slots(self, meant: Meant) -> list[str]:
        """A key head of a batch row may move only its own query heads."""
        box, share = self.box, self.box.heads // self.box.groups
        for row, group in np.ndindex(box.batch, box.groups):
            q, k, v = (x.copy() for x in self.values)
            own = row, slice(group * share, (group + 1) * share)
            q[own], k[row, group], v[row, group] = q[own][..., ::-1], -k[row, group], -v[row, group]
            stray = self.moved(q, k, v)
            stray[own] = False
            if stray.any():
                b, h, i = np.argwhere(stray)[0]
                keys = np.flatnonzero(meant(b, h)[i])[: v.shape[3]]
                read = keys[box.weights(keys, (row, group))[b, h, i] != 0]
                does = f"reads key {read[0]}" if len(read) else "moves with q or k"
                return [
                    f"batch row {b}, head {h}: wrong {'key head' if b == row else 'batch row'},"
                    f" e.g. query {i} {does} of batch row {row}, key head {group};"
                    f" expected batch row {b}, key head {h // share}"
                ]
        return []

    def leaks(self, meant: Meant) -> list[str]:
        """Change q and k after a cut, or wherever one query does not look."""
        box, at = self.box, np.arange(self.box.n)
        read = np.zeros((box.batch, box.queries, box.n), dtype=bool)
        for b, h in np.ndindex(box.batch, box.heads):
            read[b] |= meant(b, h)
        read |= box.rows[:, None] == at
        cuts = {int(box.queries * part) & ~1 for part in (0.13, 0.43, 0.77)}  # inside any block
        trials = [("future leak", np.tile(at > box.rows[i], (box.batch, 1))) for i in sorted(cuts)]
        trials += [("leak from masked positions", ~read[:, i]) for i in (box.queries // 2, -1)]
        for kind, changed in trials:
            q, k, v = self.values
            where = changed[:, None, :, None]
            q = np.where(where[:, :, box.rows], self.noise[0] - q, q)
            stray = self.moved(q, np.where(where, self.noise[1] - k, k), v)
            stray &= ~(read & changed[:, None]).any(axis=2)[:, None]
            if stray.any():
                b, h, i = np.argwhere(stray)[0]
                return [
                    f"batch row {b}, head {h}: {kind} through q or k,"
                    f" e.g. query {i} moves with positions {intervals(runs(changed[b]))}"
                ]
        return []
