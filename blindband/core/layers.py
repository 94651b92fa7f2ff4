"""The kinds of layer. Each says what position i reads twice, once for each route.

exact route     reads(spans, n)   what a set of positions reads, by interval arithmetic
measured route  allows(q, k)      attention: the mask, as an inequality
                keys(rows, n)     attention: the keys worth scoring for a tile of queries
                mix(v), memory    otherwise: a causal linear filter, and its length
planner         last_reader(j)    the last position that reads j, sinks and strides aside
                price(n)          scores over n positions, and keys cached at the last
"""

from dataclasses import dataclass
from numbers import Real

import numpy as np

from .arrays import Array, MaskRule, host, rule_answers, rule_uses
from .intervals import Bools, Floats, Ints, Spans, holds, runs, span, union
from .limits import MAX_MASKED, MAX_SCATTERED, check_fields, whole_number

FOREVER = 2**62  # a position past every context
PAST_MEASURED = 2**30  # a position past every measured context, which still fits in int32
TINY = float(np.finfo(np.float64).tiny)  # below this, float64 is subnormal
MASK_ROWS = 64  # queries that a Mask is asked about at a time


class Kind:
    """What a layer answers, unless its kind says otherwise."""

    slides = False  # it is a window, so it can be widened and given sinks
    reads_all = False  # it reads the whole past by itself
    recurrent = False
    sinks: int = 0
    stride: int | None = None
    dilation: int = 1

    @property
    def period(self) -> int:
        """The layer starts afresh at each multiple of this; 1 if it treats all places alike."""
        return 1

    @property
    def decay(self) -> float:
        """What each step of distance multiplies an input's weight by."""
        return 1.0

    @property
    def extent(self) -> int | None:
        """How many neighbouring positions it spans at most; None if it has no such bound."""
        return None

    def keeps(self, j: int) -> bool:
        """Whether every later position reads j, as a sink or as a multiple of the stride."""
        return j < self.sinks or (self.stride is not None and j % self.stride == 0)

    def last_reader(self, j: int) -> int:
        return FOREVER if self.extent is None else j + self.extent - 1

    def price(self, n: int) -> tuple[int, int]:
        return 0, 0

    def check_context(self, n: int) -> None:
        """Refuse a context that this layer cannot be followed through."""


@dataclass(frozen=True)
class Window(Kind):
    """i reads the w keys i, i - dilation, ..., the first `sinks`, and each multiple of `stride`."""

    w: int
    sinks: int = 0
    stride: int | None = None
    dilation: int = 1
    slides = True

    def __post_init__(self) -> None:
        check_fields(self, w=1, sinks=0, dilation=1)
        if self.stride is not None:
            check_fields(self, stride=1)

    @property
    def extent(self) -> int:
        return (self.w - 1) * self.dilation + 1

    def check_context(self, n: int) -> None:
        if self.stride or self.dilation > 1:
            whole_number("with strides or dilations, context", n, most=MAX_SCATTERED)

    def reads(self, spans: Spans, n: int) -> Spans:
        last = int(spans[-1, 1])
        kept = [span(0, min(self.sinks - 1, last))]
        if self.stride:
            kept.append(np.arange(0, last + 1, self.stride).repeat(2).reshape(-1, 2))
        if self.dilation == 1:
            return union(spans - (self.w - 1, 0), *kept)
        done = 1  # spans holds this many shifted copies of itself, and doubles them each round
        while step := min(done, self.w - done):
            before, spans = spans, union(spans, spans - step * self.dilation)
            if np.array_equal(before, spans):
                break
            done += step
        return union(spans, *kept)

    def allows(self, q: Ints, k: Ints) -> Bools:
        """k <= q < k + w·dilation, in steps of dilation; a kept key has no upper bound."""
        kept = k < self.sinks
        if self.stride:
            kept |= k % self.stride == 0
        until = np.where(kept, PAST_MEASURED, k + min(self.w * self.dilation, PAST_MEASURED))
        i = q.astype(np.int32)  # measured positions fit, and the Jacobian is 4% faster so
        allowed = (k.astype(np.int32) <= i) & (i < until.astype(np.int32))
        if self.dilation > 1:
            allowed &= kept | (k % self.dilation == q % self.dilation)
        return allowed

    def keys(self, rows: Ints, n: int) -> Ints:
        start, stop = max(0, int(rows[0]) - (self.w - 1) * self.dilation), int(rows[-1]) + 1
        if self.dilation <= len(rows):
            keys = np.concatenate([np.arange(min(self.sinks, start)), np.arange(start, stop)])
        else:  # most of [start, stop) is read by none of the rows
            taps = rows[:, None] - np.arange(0, stop - start, self.dilation)
            keys = np.union1d(np.arange(min(self.sinks, stop)), taps[taps >= 0])
        return np.union1d(keys, np.arange(0, stop, self.stride)) if self.stride else keys

    def price(self, n: int) -> tuple[int, int]:
        # Counted by key: a sink or a multiple of stride, at j, is scored n - j times; others w.
        sinks, d = min(self.sinks, n), self.dilation
        rest = n - sinks
        taps = min(self.w, -(-rest // d))  # -(-a // b) rounds up
        scores = sinks * n - sinks * (sinks - 1) // 2
        scores += taps * rest - d * taps * (taps - 1) // 2
        recent = min(rest, self.extent)
        if not self.stride:
            return scores, sinks + recent
        readers = n - np.arange(sinks + -sinks % self.stride, n, self.stride)
        scores += int((readers - np.minimum(self.w, -(-readers // d))).sum())
        return scores, sinks + recent + int((readers > recent).sum())


@dataclass(frozen=True)
class Full(Kind):
    """i reads [0, i]."""

    reads_all = True

    def reads(self, spans: Spans, n: int) -> Spans:
        return span(0, spans[-1, 1])

    def allows(self, q: Ints, k: Ints) -> Bools:
        return k <= q

    def keys(self, rows: Ints, n: int) -> Ints:
        return np.arange(rows[-1] + 1)

    def price(self, n: int) -> tuple[int, int]:
        return n * (n + 1) // 2, n


@dataclass(frozen=True)
class Chunk(Kind):
    """i reads [i - i mod c, i]."""

    c: int

    def __post_init__(self) -> None:
        check_fields(self, c=1)

    @property
    def period(self) -> int:
        return self.c

    @property
    def extent(self) -> int:
        return self.c

    def reads(self, spans: Spans, n: int) -> Spans:
        return union(spans - spans % (self.c, 1))

    def allows(self, q: Ints, k: Ints) -> Bools:
        return (q - q % self.c <= k) & (k <= q)

    def keys(self, rows: Ints, n: int) -> Ints:
        return np.arange(rows[0] // self.c * self.c, rows[-1] + 1)

    def last_reader(self, j: int) -> int:
        return j - j % self.c + self.c - 1

    def price(self, n: int) -> tuple[int, int]:
        chunks, rest = divmod(n, self.c)
        return (chunks * self.c * (self.c + 1) + rest * (rest + 1)) // 2, rest or self.c


class StandIn(float):
    """A number that takes the place of one that nobody gave."""


USUAL_DECAY = StandIn(0.9)


@dataclass(frozen=True)
class SSM(Kind):
    """i reads [0, i], through a linear recurrence with decay a."""

    a: float = USUAL_DECAY
    has_own_decay = False  # set below. SSM() still equals SSM(0.9).
    memory = FOREVER
    reads_all = True
    recurrent = True

    def __post_init__(self) -> None:
        a: object = self.a
        if isinstance(a, bool) or not isinstance(a, Real) or not 0 < self.a <= 1:
            raise ValueError(f"ssm's decay must be above 0 and at most 1, not {a!r:.40}")
        object.__setattr__(self, "has_own_decay", not isinstance(a, StandIn))
        object.__setattr__(self, "a", float(a))

    @property
    def decay(self) -> float:
        return self.a

    def reads(self, spans: Spans, n: int) -> Spans:
        return span(0, spans[-1, 1])

    def mix(self, v: Floats) -> Floats:
        """h[i] = a·h[i-1] + b·v[i], with b = 1."""
        h = v.copy()
        for i in range(1, len(h)):
            h[i] += self.a * h[i - 1]
        # 0.9 times 2.5e-323 rounds to itself. Later layers would grow that into a false non-zero.
        h[(h > -TINY) & (h < TINY)] = 0.0
        return h


@dataclass(frozen=True)
class Conv(Kind):
    """i reads [i - k + 1, i], with no attention."""

    k: int

    def __post_init__(self) -> None:
        check_fields(self, k=1)

    @property
    def memory(self) -> int:
        return self.k

    @property
    def extent(self) -> int:
        return self.k

    def reads(self, spans: Spans, n: int) -> Spans:
        return union(spans - (self.k - 1, 0))

    def mix(self, v: Floats) -> Floats:
        """h[i] = (v[i] + ... + v[i-k+1]) / k. A running sum would leak rounding past k."""
        h = v.copy()
        for lag in range(1, min(self.k, len(v))):
            h[lag:] += v[:-lag]
        h /= self.k
        return h


@dataclass(frozen=True, eq=False)
class Mask(Kind):
    """i reads what a boolean array or a rule(b, h, q, kv) allows, in any head.

    An array has shape (n, n), or (batch, heads, n, n), where any batch row counts too. For a
    kernel with fewer queries than keys, it may have one row for each query.
    """

    rule: Array | MaskRule
    heads: int = 1

    def __post_init__(self) -> None:
        check_fields(self, heads=1)
        if callable(self.rule):
            return
        array = host(self.rule)
        if array.dtype != bool or array.ndim not in (2, 4) or array.shape[-2] > array.shape[-1]:
            raise ValueError(
                "a Mask takes a rule, such as a BlockMask's mask_mod, or a boolean (queries, keys)"
                " or (batch, heads, queries, keys) array, True where a query may read a key;"
                f" not {array.dtype} of shape {array.shape}"
            )
        object.__setattr__(self, "rule", array)
        if array.ndim == 4:
            object.__setattr__(self, "heads", array.shape[1])

    @property
    def batch(self) -> int:
        return 1 if callable(self.rule) or self.rule.ndim == 2 else len(self.rule)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """An array's (queries, keys); a rule has none."""
        return None if callable(self.rule) else tuple(self.rule.shape[-2:])

    def check_context(self, n: int) -> None:
        whole_number("with a Mask, context", n, most=MAX_MASKED)
        if self.shape not in (None, (n, n)):
            raise ValueError(f"a Mask has shape {self.shape}, but the context is {n}")
        if not callable(self.rule):
            return
        # Another head or batch row may read what this one is blind to.
        if self.heads == 1 and rule_uses(self.rule, "h"):
            raise ValueError(
                "a Mask's rule depends on h: pass Mask(rule, heads=H), or choose one head, as in"
                " lambda b, h, q, kv: rule(b, 0, q, kv)"
            )
        if rule_uses(self.rule, "b"):
            raise ValueError(
                "a Mask's rule depends on b: choose one batch row, as in"
                " lambda b, h, q, kv: rule(0, h, q, kv)"
            )

    def reads(self, spans: Spans, n: int) -> Spans:
        positions = np.arange(n)
        read = holds(spans, positions)
        rows = positions[read]
        for start in range(0, len(rows), MASK_ROWS):
            read |= self.allows(rows[start : start + MASK_ROWS, None], positions).any(axis=0)
            if read.all():
                break
        return runs(read)

    def allows(self, q: Ints, k: Ints) -> Bools:
        allowed = np.zeros((len(q), len(k)), dtype=bool)
        for b, h in np.ndindex(self.batch, self.heads):
            allowed |= self.head(b, h, q, k)
        return allowed

    def head(self, b: int, h: int, q: Ints, k: Ints) -> Bools:
        """What one head of one batch row allows."""
        if callable(self.rule):
            return rule_answers(self.rule, b, h, q, k)
        array = self.rule[b % self.batch, h % self.heads] if self.rule.ndim == 4 else self.rule
        return np.asarray(array[q, k])

    def keys(self, rows: Ints, n: int) -> Ints:
        positions = np.arange(n)
        return positions[self.allows(rows[:, None], positions).any(axis=0)]


Attention = Window | Full | Chunk | Mask
Causal = Window | Full | Chunk | SSM | Conv  # the kinds that stack text can name
Layer = Causal | Mask
