"""The kinds of layer. Each says what position i reads twice, once for each route.

exact route     reads(spans, n)   what a set of positions reads, by interval arithmetic
measured route  allows(q, k)      attention: the mask, as an inequality
                keys(rows, n)     attention: the keys worth scoring for a tile of queries
                mix(v), memory    otherwise: a causal linear filter, and its length
planner         last_reader(j)    the last position that reads j, sinks and strides aside
                price(n)          scores over n positions, and keys cached at the last
"""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from .arrays import Array, Rule, host, ruled
from .intervals import Bools, Floats, Ints, Spans, holds, runs, span, union

MAX_DEPTH = 10_000
MAX_CONTEXT = 2**40
MAX_SCATTERED = 2**22  # strides and dilations leave up to one interval for every two positions
MAX_MASKED = 2**15  # a Mask is asked about every pair
FOREVER = 2**62
TINY = float(np.finfo(np.float64).tiny)  # below this, float64 is subnormal


def whole(name: str, value: object, least: int = 1, most: int = MAX_CONTEXT) -> int:
    """value as an int, if it is a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {value}")
    return int(value)


def _check(layer: object, **least: int) -> None:
    """Validate a layer's integer fields. NumPy's integers become ints, which cannot overflow."""
    for field, bound in least.items():
        name = f"{type(layer).__name__.lower()}'s {field}"
        object.__setattr__(layer, field, whole(name, getattr(layer, field), bound))


@dataclass(frozen=True)
class Window:
    """i reads the w keys i, i - dilation, ..., the first `sinks`, and each multiple of `stride`."""

    w: int
    sinks: int = 0
    stride: int | None = None
    dilation: int = 1

    def __post_init__(self) -> None:
        _check(self, w=1, sinks=0, dilation=1)
        if self.stride is not None:
            _check(self, stride=1)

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
        kept = (k < self.sinks) | (k % self.stride == 0) if self.stride else k < self.sinks
        until = np.where(kept, 2**30, k + min(self.w * self.dilation, 2**30))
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

    def last_reader(self, j: int) -> int:
        return j + (self.w - 1) * self.dilation

    def price(self, n: int) -> tuple[int, int]:
        # Counted by key: a sink or a multiple of stride, at j, is scored n - j times; others w.
        sinks, d = min(self.sinks, n), self.dilation
        rest = n - sinks
        taps = min(self.w, -(-rest // d))
        scores = sinks * n - sinks * (sinks - 1) // 2 + taps * rest - d * taps * (taps - 1) // 2
        recent = min(rest, (self.w - 1) * d + 1)
        if not self.stride:
            return scores, sinks + recent
        readers = n - np.arange(sinks + -sinks % self.stride, n, self.stride)
        scores += int((readers - np.minimum(self.w, -(-readers // d))).sum())
        return scores, sinks + recent + int((readers > recent).sum())


@dataclass(frozen=True)
class Full:
    """i reads [0, i]."""

    def reads(self, spans: Spans, n: int) -> Spans:
        return span(0, spans[-1, 1])

    def allows(self, q: Ints, k: Ints) -> Bools:
        return k <= q

    def keys(self, rows: Ints, n: int) -> Ints:
        return np.arange(rows[-1] + 1)

    def last_reader(self, j: int) -> int:
        return FOREVER

    def price(self, n: int) -> tuple[int, int]:
        return n * (n + 1) // 2, n


@dataclass(frozen=True)
class Chunk:
    """i reads [i - i mod c, i]."""

    c: int

    def __post_init__(self) -> None:
        _check(self, c=1)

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


@dataclass(frozen=True)
class SSM:
    """i reads [0, i], through a linear recurrence with decay a."""

    a: float = 0.9
    memory = FOREVER

    def __post_init__(self) -> None:
        a: object = self.a
        if isinstance(a, bool) or not isinstance(a, Real) or not 0 < self.a <= 1:
            raise ValueError(f"ssm's decay must be above 0 and at most 1, not {a!r:.40}")
        object.__setattr__(self, "a", float(a))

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

    def last_reader(self, j: int) -> int:
        return FOREVER

    def price(self, n: int) -> tuple[int, int]:
        return 0, 0


@dataclass(frozen=True)
class Conv:
    """i reads [i - k + 1, i], with no attention."""

    k: int

    def __post_init__(self) -> None:
        _check(self, k=1)

    @property
    def memory(self) -> int:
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

    def last_reader(self, j: int) -> int:
        return j + self.k - 1

    def price(self, n: int) -> tuple[int, int]:
        return 0, 0


@dataclass(frozen=True, eq=False)
class Mask:
    """i reads what a boolean array or a rule(b, h, q, kv) allows, in any head.

    An array has shape (n, n), or (batch, heads, n, n), where any batch row counts too.
    """

    rule: Array | Rule
    heads: int = 1

    def __post_init__(self) -> None:
        _check(self, heads=1)
        if not callable(self.rule):
            array = host(self.rule)
            if array.dtype != bool or array.ndim not in (2, 4) or len({*array.shape[-2:]}) > 1:
                raise ValueError(
                    "a Mask takes a rule, such as a BlockMask's mask_mod, or a boolean (n, n) or"
                    " (batch, heads, n, n) array, True where a query may read a key;"
                    f" not {array.dtype} of shape {array.shape}"
                )
            object.__setattr__(self, "rule", array)
            object.__setattr__(self, "heads", array.shape[1] if array.ndim == 4 else self.heads)

    @property
    def batch(self) -> int:
        return 1 if callable(self.rule) or self.rule.ndim == 2 else len(self.rule)

    def reads(self, spans: Spans, n: int) -> Spans:
        positions = np.arange(n)
        read = holds(spans, positions)
        rows = positions[read]
        for start in range(0, len(rows), 64):
            read |= self.allows(rows[start : start + 64, None], positions).any(axis=0)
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
            return ruled(self.rule, b, h, q, k)
        array = self.rule[b % self.batch, h % self.heads] if self.rule.ndim == 4 else self.rule
        return np.asarray(array[q[:, 0]][:, k])

    def varies(self, n: int, i: int, others: Iterable[tuple[int, int]]) -> bool:
        """Whether any of these (b, h) differs from (0, 0), at query i or a few others."""
        q, k = np.append(np.linspace(0, n - 1, 7, dtype=np.int64), i)[:, None], np.arange(n)
        first = self.head(0, 0, q, k)
        with suppress(ValueError):  # past the end of a table that the rule has captured
            return any(not np.array_equal(self.head(b, h, q, k), first) for b, h in others)
        return False

    def keys(self, rows: Ints, n: int) -> Ints:
        positions = np.arange(n)
        return positions[self.allows(rows[:, None], positions).any(axis=0)]


Attention = Window | Full | Chunk | Mask
Causal = Window | Full | Chunk | SSM | Conv  # the kinds that stack text can name
Layer = Causal | Mask


def scattered(stack: Iterable[Layer]) -> bool:
    """Whether strides or dilations can break the support into many intervals."""
    return any(isinstance(x, Window) and (x.stride or x.dilation > 1) for x in stack)


def all_to_all(stack: Iterable[Layer]) -> bool:
    """Whether some layer reads the whole past by itself."""
    return any(not isinstance(x, Mask) and x.last_reader(0) == FOREVER for x in stack)


def listed(stack: Iterable[Layer]) -> list[Layer]:
    if isinstance(stack, str) or not isinstance(stack, Iterable):
        raise ValueError("a stack is a list of layers, such as [Window(8)] or parse('window(8)')")
    layers = list(stack)
    whole("the number of layers", len(layers), most=MAX_DEPTH)
    for layer in layers:
        if not isinstance(layer, Layer):
            raise ValueError(f"a stack holds layers, such as Full(), not {layer!r:.60}")
    return layers


def checked(
    stack: Iterable[Layer], context: int, position: int, batched: bool = False
) -> tuple[list[Layer], int, int]:
    """The arguments that every route takes, validated, with position counted from 0."""
    layers, n = listed(stack), whole("context", context)
    if scattered(layers):
        whole("with strides or dilations, context", n, most=MAX_SCATTERED)
    i = whole("position", position, -n, n - 1) % n
    for mask in {layer for layer in layers if isinstance(layer, Mask)}:
        whole("with a Mask, context", n, most=MAX_MASKED)
        if not callable(mask.rule):
            if mask.rule.shape[-1] != n:
                raise ValueError(f"a Mask has shape {mask.rule.shape}, but the context is {n}")
        elif mask.heads == 1 and mask.varies(n, i, ((0, h) for h in range(1, 128))):
            warnings.warn("a Mask's rule depends on h, but heads=1: pass heads=H", stacklevel=3)
        elif not batched and mask.varies(n, i, ((b, 0) for b in range(1, 8))):
            warnings.warn("a Mask's rule depends on b; this is for batch row 0", stacklevel=3)
    return layers, n, i
