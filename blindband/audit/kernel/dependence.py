"""Whose q, k and v each row depends on. These rules hold under any scale, cap or RoPE."""

import math
from collections.abc import Callable, Iterator
from itertools import starmap

import numpy as np

from ...core.intervals import Bools, Floats
from ..precision import ROUNDINGS, shares_off
from .allowed import Allowed
from .bias import Bias, counted_twice
from .blame import blame_a_key, first_needed
from .calls import NO_SET, Kernel, Row, first_index
from .noise import HIGH_SCORE, LOUD, Sample, overflowed, shifted

VERY_LOUD = 64  # enough for a shared quantisation scale to cost the other values six bits
MOST_OF_A_ROW = 0.9  # where one key has more of the weight, the scores hardly matter
FEWEST_ROUNDS = 10  # in each, a random half of the keys, or of the queries, is changed


def _random_halves(shape: tuple[int, ...]) -> Iterator[Bools]:
    """Each entry has a code of its own, a bit to a round, so any two are parted in some round."""
    count = math.prod(shape)
    rounds = max(FEWEST_ROUNDS, count.bit_length())
    codes = np.random.default_rng(0).choice(2**rounds, shape, replace=False)
    return ((codes >> bit) % 2 == 1 for bit in range(rounds))


class Dependence:
    def __init__(self, box: Kernel, allowed: Allowed, noise: Sample, bias: Bias) -> None:
        self.box = box
        self.allowed = allowed
        self.noise = noise
        self.output = box(*noise)
        self.bias = bias
        self.precision = bias.precision

    def _moved(self, q: Floats, k: Floats, v: Floats, eps: float) -> Bools:
        """The rows that are farther from their outputs on noise than both can have been rounded.

        An overflow is no move: the comparison at far scores tells of it.
        """
        outputs = self.box(q, k, v)
        return (shares_off(outputs, self.output) > 2 * ROUNDINGS * eps) & ~overflowed(outputs)

    def foreign_values(self) -> list[str]:
        """A row has no weight at all on the v of another batch row or key head.

        Those are numbered, and put in two sets for each bit of their number: where it is 0, and
        where it is 1. So for any two, some set holds the one and not the other.
        """
        box = self.box
        numbers = np.arange(box.given.batch * box.given.key_heads).reshape(
            box.given.batch, box.given.key_heads, 1, 1
        )
        bits = (numbers >> np.arange(numbers.size.bit_length())) % 2 == 1
        members = np.concatenate([~bits, bits], axis=3)  # (batch, key heads, 1, sets)
        for sets in box.given.blocks(np.arange(members.shape[3])):
            v = np.zeros((*numbers.shape[:3], box.given.width), dtype=bool)  # a set to a feature
            v[..., : len(sets)] = members[..., sets]
            foreign = (box(0.0, 0.0, v) != 0) & ~v.repeat(box.given.group, axis=1)
            foreign = foreign[..., : len(sets)]
            if foreign.any():
                b, h, query, feature = first_index(foreign)
                keys = np.broadcast_to(v[..., feature], box.given.keys_shape)
                return blame_a_key(
                    self.box, self.allowed, (b, h, query), keys, self._reading, " reads {}"
                )
        return []

    def _reading(self, keys: Bools) -> Bools:
        return np.asarray(self.box(0.0, 0.0, keys[..., None]).any(axis=3))

    def unread_queries(self) -> list[str]:
        """A head that shares its weight among keys moves with this call's q."""
        box, noise, bias = self.box, self.noise, self.bias
        still = np.asarray((bias.largest < MOST_OF_A_ROW * bias.total).any(axis=2))
        for size in (LOUD, -LOUD):
            box(*noise)  # what a kernel that lags by a call will use next
            other = box(size * np.roll(noise.q, 1, axis=3), noise.k, noise.v)
            moves = shares_off(other, self.output).max(axis=2)
            still &= moves <= max(box.given.eps, self.precision.eps / ROUNDINGS)
        if not still.any():
            return []
        b, h = first_index(still)
        return [f"batch row {b}, head {h}: q or k is not read: no output moves with this call's q"]

    def unread_key(self, row: Row, key: int) -> list[str]:
        """In a row with no bias and several keys, a key's weight moves with its own k."""
        bias = self.bias
        if not bias.level_rows()[row[:2]].all() or bias.largest[row] >= bias.total[row]:
            return []
        is_key = (np.arange(self.box.given.n) == key)[:, None]
        weights = [
            self.box(self.noise.q, size * self.noise.k[:, :, [at]] * is_key, is_key)[row][0]
            for size, at in ((0, key), (LOUD, key), (-LOUD, key - 1), (LOUD, key - 1))
        ]
        if not weights[0] or np.ptp(weights):
            return []
        b, h, query = row
        return [
            f"batch row {b}, head {h}: a key's k is not read, e.g."
            f" {self.box.query_text(b, query)} gives key {key} the same weight whatever its k"
        ]

    def misplaced_keys(self) -> list[str]:
        """A softmax gives key j the weight exp(s[j]) / Z. When the k of other keys changes, only Z
        does, so the keys that were left alone keep their ratios."""
        return next(
            filter(None, map(self._ratios_lost, _random_halves(self.box.given.keys_shape))), []
        )

    def _ratios_lost(self, changed: Bools) -> list[str]:
        """The keys that stay at 0 are dealt into pools, one to a feature, and read in one call."""
        box, slack = self.box, self.precision.weight_slack
        pools = np.where(changed, NO_SET, np.cumsum(~changed, axis=2) % box.given.width)
        keys = box.given.n / box.given.width
        before = box.shares(self.noise.q, 0.0, pools)

        def lost(some: Bools) -> Bools:
            after = box.shares(self.noise.q, self.noise.k * some[..., None], pools)
            # It is NaN, which is no fault, where a row has no such key.
            factor = after.sum(axis=3, keepdims=True) / before.sum(axis=3, keepdims=True)
            allowed = slack(after, box.given.n, keys) + np.abs(factor) * slack(
                before, box.given.n, keys
            )
            return (np.abs(after - factor * before) > allowed).any(axis=3)

        if not (rows := lost(changed)).any():
            return []
        verb = " gives other keys weights whose ratios change with {}"
        return blame_a_key(self.box, self.allowed, first_index(rows), changed, lost, verb)

    def masked_keys(self, suspect: Row | None) -> list[str]:
        """A row does not move with the k of keys that it may not read.

        A call can try one row of each batch row. So beside the middle ones, it tries the suspect,
        and the row whose weights sum to least: a key in the denominator alone lowers that sum.
        """
        box = self.box
        high = shifted(self.noise, HIGH_SCORE)
        sums = box.sums(high.q, high.k)
        sums[box.ignored | np.isnan(sums)] = np.inf
        trials = [(self.allowed.middle_rows(), -LOUD)]
        for row in filter(None, (suspect, first_index(sums == sums.min()))):
            alone = np.zeros_like(box.ignored)
            alone[row] = True
            trials += [(alone, -LOUD), (alone, LOUD)]
        return next(filter(None, starmap(self._leak_through_k, trials)), [])

    def _leak_through_k(self, tried: Bools, times: float) -> list[str]:
        noise, masked = self.noise, self.allowed.masked_for(tried)

        def moved(changed: Bools) -> Bools:
            k = np.where(changed[..., None], times * noise.k, noise.k)
            return self._moved(noise.q, k, noise.v, self.precision.eps)

        if not (rows := moved(masked) & tried).any():
            return []
        verb = " moves with {}, though it gives that key no weight"
        return blame_a_key(self.box, self.allowed, first_index(rows), masked, moved, verb)

    def masked_values(self) -> list[str]:
        """A warning if a row moves with the size of values that it may not read."""
        (q, k, v), tried = self.noise, self.allowed.middle_rows()
        masked = self.allowed.masked_for(tried)
        positions = self.allowed.positions.max(axis=1, where=tried[:, 0], initial=0)
        future = masked & (np.arange(self.box.given.n) > positions[:, None, None])
        for leak, louder in (("future leak", future), ("leak from masked positions", masked)):
            loud = np.where(louder[..., None], VERY_LOUD * v, v)
            if louder.any() and (rows := self._moved(q, k, loud, self.box.given.eps) & tried).any():
                place = self.box.row_text(first_index(rows))
                return [f"{leak} through v: in {place} moves with values that it does not read"]
        return []

    def foreign_queries(self) -> list[str]:
        """A row does not move with any query but its own."""
        noise = self.noise

        def moved(changed: Bools) -> Bools:
            q = np.where(changed[..., None], -noise.q, noise.q)
            return self._moved(q, noise.k, noise.v, self.precision.eps)

        for changed in _random_halves(self.box.ignored.shape):
            if (rows := moved(changed) & ~changed).any():
                break
        else:
            return []
        b, h, query = row = first_index(rows)
        other_row, other_head, other = first_needed(changed, lambda some: moved(some)[row])
        source = self.box.query_text(other_row, other)
        if (other_row, other_head) != (b, h):
            cause = "wrong query head" if other_row == b else "wrong batch row"
            source += f" of batch row {other_row}, head {other_head}"
        else:
            cause = "future leak through q" if other > query else "leak from another query"
        example = f"{self.box.query_text(b, query)} moves with {source}"
        return [f"batch row {b}, head {h}: {cause}, e.g. {example}"]


CAUSES: tuple[Callable[[Dependence], list[str]], ...] = (  # the plainest first
    lambda dependence: counted_twice(dependence.box, dependence.bias),
    Dependence.foreign_values,
    Dependence.unread_queries,
    Dependence.misplaced_keys,
    Dependence.foreign_queries,
)
