"""Hold a transformers model against its stack: each layer alone, then cached decoding."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ..core.arrays import is_from
from ..core.exact import support
from ..core.intervals import Bools, Floats, Ints, holds
from ..core.layers import SSM, Layer, checked, listed, whole
from ..core.plan import sinks
from ..read.config import from_config
from ..read.text import show
from . import faults
from .harness import Harness, NoCache, Outputs

USUAL, MOST = 300, 1100  # positions tried, unasked and at all
DRAWS = 8  # inputs tried before a pair is called missing


def assert_model(model: Any, n: int | None = None, stack: Iterable[Layer] | None = None) -> None:
    """Raise an AssertionError that names the layer, unless each reads what the stack says and
    cached decoding equals one prefill. The stack is the config's, unless one is given."""
    __tracebackhide__ = True
    if not is_from("transformers", model):
        raise ValueError("assert_model takes a transformers model; assert_reach takes a function")
    layers = listed(from_config(model.config.to_dict()) if stack is None else stack)
    n = _length(layers, n, model.config.get_text_config().to_dict())
    checked(layers, n, -1)
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        harness = Harness(model.eval(), n, undo)
        each, rest = divmod(len(layers), len(harness.layers))  # LongCat attends twice in a block
        if rest or (each > 1 and stack is not None):
            raise ValueError(f"the model has {len(harness.layers)} layers, the stack {len(layers)}")
        audit = Audit(harness, [tuple(layers[k : k + each]) for k in range(0, len(layers), each)])
        lines = audit.prefill() or audit.decoding()
    if lines:
        raise AssertionError("\n  ".join(lines))
    for note, where in audit.notes.items():
        warnings.warn(note + f", in layers {sorted(where)}" * bool(where), stacklevel=2)


def _length(stack: Sequence[Layer], n: int | None, config: dict[str, Any]) -> int:
    """Enough positions to pass every window, and to wrap a ring buffer if that is cheap."""
    widest = max(faults.sized(stack), key=lambda x: x.last_reader(0), default=None)
    reach = widest.last_reader(0) + 1 if widest else 1
    enough = reach + sinks(stack) + 1
    if n is None:
        n = max(16, enough + min(reach, 16) + 2)
        if n <= USUAL:
            return n
    elif whole("n", n, 4, MOST) >= enough:
        return n
    keys = (k for k, x in config.items() if x == reach and ("window" in k or "chunk" in k))
    raise ValueError(
        f"{show([widest] if widest else stack)} needs n >= {enough:,}, a pass for each. If that is"
        f" too long to try, shrink it: load the model with {next(keys, 'sliding_window')}=8 in its"
        " config"
    )


class Audit:
    def __init__(self, harness: Harness, blocks: list[tuple[Layer, ...]]) -> None:
        self.harness, self.blocks = harness, blocks
        self.notes = defaultdict[str, set[int]](set)  # what was not checked, and in which layers
        self.rng, self.embedded = np.random.default_rng(0), harness.run(None)[-1]
        self.at, self.x = np.arange(harness.n), self.noise()
        self.base = harness.run([self.x] * len(blocks))
        for k, again in harness.run([self.x] * len(blocks)).items():
            if not np.abs(again - self.base[k]).max() <= harness.eps**0.75 * np.abs(again).max():
                raise ValueError(f"layer {k} returns NaN, or is not repeatable even in eval mode")

    def noise(self) -> Floats:
        """An input of the size that the first layer is used to."""
        return self.rng.standard_normal(self.embedded.shape) * float(self.embedded.std() or 1)

    def moves(self, tried: list[int], cols: Ints, prefill: int | None) -> Outputs:
        """For each layer, [i, c]: how far output i moves with input cols[c], against its size."""
        x, other, moves = self.noise(), self.noise(), {k: list[Floats]() for k in tried}

        def run(changed: Floats) -> Outputs:
            fed = [changed if k in tried else x for k in range(len(self.blocks))]
            return dict(enumerate(fed)) | self.harness.run(fed, prefill)  # image layers are skipped

        base = run(x)
        for j in cols:
            out = run(np.where((self.at == j)[:, None], other, x))
            for k in tried:
                moves[k].append(np.abs(out[k] - base[k]).max(axis=1) / np.abs(base[k]).max())
        return {k: np.column_stack(columns) for k, columns in moves.items()}

    def faults(
        self, tried: list[int], cols: Ints, prefill: int | None = None
    ) -> dict[int, list[str]]:
        """What is wrong with each of these layers, all tried in the same passes."""
        n, rounding = len(self.at), self.harness.eps**0.75
        rows = {x: [holds(support(x, n, i), cols) for i in range(n)] for x in set(self.blocks)}
        expected = {k: np.array(rows[self.blocks[k]]) for k in tried}
        moves = self.moves(tried, cols, prefill)

        def seen(k: int) -> Bools:
            # Routed experts round differently when another token changes expert.
            jitter = min(4 * moves[k].max(where=~expected[k], initial=0), rounding)
            return np.asarray(~(moves[k] <= jitter))

        # A sharp softmax misses other pairs on each input. A mask misses the same ones.
        first = {k: expected[k] & ~seen(k) for k in tried if SSM not in map(type, self.blocks[k])}
        for draw in range(DRAWS):
            gaps = {k: expected[k] & ~seen(k) for k in first}
            if not any(x.any() and (draw < 2 or (x != first[k]).any()) for k, x in gaps.items()):
                break
            more = self.moves(tried, cols, prefill)
            moves = {k: np.maximum(moves[k], more[k]) for k in tried}

        found, back, ids = {}, self.at[:, None] - cols, np.zeros(n, dtype=np.int64)
        for k in tried:
            missing = cut = expected[k] & ~(shown := seen(k))
            if k not in first:  # a state may fade below rounding at once
                cut = missing & ~shown[back > 0].any()
                if missing[back > n // 2].all() and not cut.any():
                    self.notes["the state fades too quickly to show how far it reaches"].add(k)
            elif (missing != first[k]).any():  # so only a distance that no row reads counts
                cut = missing & ~np.isin(back, back[shown]) & (back < n - 3)
                if missing.any() and not cut.any():
                    self.notes["some allowed pairs were too faint to check"].add(k)
            if cut.any() or (shown & ~expected[k]).any():
                found[k] = faults.named(moves[k], shown, expected[k], cut, cols, ids)
                found[k] += faults.behaviour(shown, expected[k], cols, ids, self.blocks[k])
        return found

    def prefill(self) -> list[str]:
        tried = list(range(len(self.blocks)))
        while True:  # a layer that borrows another's keys moves with that one's input too
            found = self.faults(tried, self.at)
            if len(found) in (0, len(tried)):
                break
            tried = list(found)
        if not found:
            return []
        first, *others = found
        also = f" (wrong too: layer {', '.join(map(str, others))})" * bool(others)
        name = f"layer {first} does not have the reach of {show(self.blocks[first])}{also}"
        return [name, *found[first]]

    def decoding(self) -> list[str]:
        n = len(self.x)
        for prefill in (2, n - 3):  # the cache fills while decoding; the prefill overfills it
            try:
                decoded = self.harness.run([self.x] * len(self.blocks), prefill)
            except NoCache:
                self.notes["the model returns no cache, so decoding was not checked"] = set()
                break
            for k, whole_pass in self.base.items():
                gap = np.abs(decoded[k] - whole_pass).max(axis=1) / np.abs(whole_pass).max()
                if (wrong := ~(gap <= self.harness.eps**0.6)).any():
                    i = int(wrong.argmax())
                    name = f"layer {k}, {show(self.blocks[k])}" if k >= 0 else "the embedding"
                    # Each input costs n steps, so a long run tries only those near the edge.
                    oldest = support(self.blocks[max(k, 0)], n, i)[-1, 0]
                    cols = self.at[abs(self.at - oldest) <= (2 if n > 32 else n)]
                    return [
                        f"{name}: cached decoding differs from one prefill, whose reach is right",
                        f"after {prefill} tokens of prefill, output {i} is off by {gap[i]:.2%}",
                        *(self.faults([k], cols, prefill).get(k, []) if k >= 0 else []),
                    ]
        return []
