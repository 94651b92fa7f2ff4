"""Each layer of a model alone, and then all of them under each way to cut the sequence."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np

from ...core.exact import support
from ...core.intervals import Floats, Ints, holds
from ...core.layers import Layer
from ...describe import stack_text
from .. import schedules
from ..fading import SHRINK, compare
from ..messages import CallFailed, behaviour_lines, fault_lines
from ..pairs import Expected, Found, expected_pairs
from ..precision import check_repeats, shares_off
from ..schedules import Call, Difference, Schedule, call_by_call, first_difference, prefill_then
from .harness import EMBEDDING, FINAL, Harness, Inputs, Outputs

Block = tuple[Layer, ...]  # what one of the model's layers should read. LongCat's attend twice.
LAYER_ATTEMPTS = 6  # before a pair is called missing; the last input is below any norm's epsilon
JITTER_SPREAD = 4  # rounding in the past may be this many times what it is in the future
MOST_CALLS_FOR_A_CAUSE = 1000  # beyond these, only the inputs near the edge of the reach are tried
NEAR_THE_EDGE = 2
FAR_ENOUGH = 7 / 8  # of n. Farther distances have few pairs, which a gate can shut by chance.


class LayerAudit:
    """Every layer is fed the same random states, so one pass tries all, and none hides another."""

    def __init__(
        self, harness: Harness, blocks: list[Block], masks: list[Block] | None, atol: float | None
    ) -> None:
        self.harness = harness
        self.atol = atol
        self.blocks = blocks
        self.masks = masks  # the config's word on layers that reuse keys
        self.n = harness.n
        self.positions = np.arange(self.n)
        self.one_pass: Schedule = (Call(self.n),)
        self.notes = defaultdict[str, set[int]](set)  # what was not checked, and in which layers
        self.rng = np.random.default_rng(0)

        tokens = self.rng.choice(harness.words, self.n)
        self.embedded = self.run(Inputs(tokens, None), self.one_pass)[EMBEDDING]
        self.inputs = Inputs(tokens, [self.noise()] * len(blocks))
        self.base = self.run(self.inputs, self.one_pass)
        for part, again in self.run(self.inputs, self.one_pass).items():
            if not np.isfinite(again).all():
                raise ValueError(f"{self.name(part)} has NaN or infinity")
            allowed = self._stray(again)
            check_repeats(self.name(part), self.base[part], again, allowed, "It is in eval mode")

    def _stray(self, outputs: Floats) -> float:
        """How far rounding can move outputs that do not read what was changed."""
        return max(self.harness.precision.stray * float(np.abs(outputs).max()), self.atol or 0.0)

    def name(self, part: Any) -> str:
        if part in (EMBEDDING, FINAL):
            return str(part)
        return f"layer {part}, {stack_text(self.blocks[part])}"

    def run(self, inputs: Inputs, schedule: Schedule) -> Outputs:
        calls = call_by_call(partial(self.harness.advance, inputs), schedule)
        return {part: np.concatenate([x[part] for x in calls]) for part in calls[0]}

    def noise(self) -> Floats:
        """States of the size that the first layer is used to."""
        return self.rng.standard_normal(self.embedded.shape) * float(self.embedded.std() or 1)

    def moves(
        self, changed: Collection[int], cols: Ints, schedule: Schedule, attempt: int = 0
    ) -> Outputs:
        """For each part, [i, c]: how far output i moves when these layers' input cols[c] changes.

        If they are all the layers, the token changes too.
        """
        depth, words = len(self.blocks), self.harness.words
        states, other_states = self.noise() / SHRINK**attempt, self.noise()
        picks = self.rng.integers(len(words), size=self.n)
        other_picks = (picks + 1) % len(words) if len(changed) == depth else picks

        def outputs(j: int) -> Outputs:
            here = self.positions == j
            new = np.where(here[:, None], other_states, states)
            fed = [new if k in changed else states for k in range(depth)]
            ran = self.run(Inputs(words[np.where(here, other_picks, picks)], fed), schedule)
            return dict(enumerate(fed)) | ran  # a layer for images is skipped, and changes nothing

        base, columns = outputs(-1), defaultdict[Any, list[Floats]](list)
        for j in cols:
            for part, values in outputs(j).items():
                columns[part].append(np.abs(values - base[part]).max(axis=1))
        return {x: self._without_jitter(np.column_stack(columns[x]), cols, base[x]) for x in base}

    def _without_jitter(self, moves: Floats, cols: Ints, base: Floats) -> Floats:
        """Routed experts round differently when any token changes expert, even a later one."""
        in_future = moves[np.arange(len(moves))[:, None] < cols].max(initial=0.0)
        jitter = min(JITTER_SPREAD * in_future, self._stray(base))
        return np.where(moves > jitter, moves, 0.0)

    def rounding(self, part: Any) -> Floats:
        return self.harness.precision.least_moves(self.base.get(part, self.embedded))

    def findings(self, changed: Collection[int], meant: dict[Any, Block]) -> dict[Any, Found]:
        """What each of these parts reads, against what it is meant to."""
        one_segment = np.zeros(self.n, dtype=np.int64)
        expected = {x: expected_pairs(x, one_segment, self.positions) for x in set(meant.values())}

        @cache
        def all_moves(attempt: int) -> Outputs:
            return self.moves(changed, self.positions, self.one_pass, attempt)

        def own_moves(part: Any, attempt: int, cols: Ints) -> Floats:
            return all_moves(attempt)[part][:, cols]

        findings = {}
        for part, block in meant.items():
            moves = partial(own_moves, part)
            if part == FINAL:  # it is fed through the last layer alone, so only extra reach counts
                sizes = moves(0, self.positions)
                findings[part] = Found(expected[block], sizes, cut=np.zeros(sizes.shape, bool))
            elif any(layer.recurrent for layer in block):
                findings[part] = _of_a_state(expected[block], moves(0, self.positions))
            else:
                findings[part] = compare(
                    moves, LAYER_ATTEMPTS, expected[block], self.rounding(part), block
                )
        return findings

    def reach_faults(self) -> list[str]:
        """Each layer on its own input, then on any keys that it reuses, then the whole model."""
        own = dict(enumerate(self.blocks))
        stack = tuple(chain(*self.blocks))
        found = self.findings(own, {**own, FINAL: stack})
        final = found.pop(FINAL)

        suspects = _wrong(found)
        found = self._tried_apart(found)
        if lines := _layer_lines(found, own):
            return lines

        reusers = self._masks_on_reused_keys(suspects)
        found |= self.findings(own, reusers)
        if lines := _layer_lines(found, reusers, ", over the keys that it reuses"):
            return lines

        if final.wrong:
            title = f"each layer is right, but {FINAL} reads more than {stack_text(stack)}"
            return [title, *fault_lines(final)]
        for k, finding in found.items():
            self._note_faded(k, finding)
        return []

    def _tried_apart(self, found: dict[int, Found]) -> dict[int, Found]:
        """A layer that reuses another's keys moves with that one's input too, and so looks wrong.

        Try those that look wrong again, with the inputs of all the others held still.
        """
        changed = list(found)
        while 0 < len(wrong := _wrong(found)) < len(changed):
            changed = wrong
            found = found | self.findings(changed, {k: self.blocks[k] for k in changed})
        return found

    def _masks_on_reused_keys(self, suspects: list[int]) -> dict[int, Block]:
        """The layers that the config says reuse keys. Any other that seemed to gets a note."""
        masks = {k: mask for k, mask in enumerate(self.masks or ()) if mask != self.blocks[k]}
        for k in set(suspects) - set(masks):
            note = "a layer reuses an earlier one's keys, under a mask that was not checked"
            self.notes[note].add(k)
        return masks

    def _note_faded(self, k: int, found: Found) -> None:
        if not found.faded.any():
            return
        if not any(layer.recurrent for layer in self.blocks[k]):
            self.notes["some allowed pairs were too faint to check"].add(k)
            return
        distances = (self.positions[:, None] - self.positions)[found.seen]
        if distances.max() < FAR_ENOUGH * self.n:
            note = "the state fades below rounding, or is cut off, so its reach was not checked"
            self.notes[note].add(k)

    def decoding_error(self) -> float:
        """How far single tokens are from one pass, as a share of an output's size."""
        (schedule,) = prefill_then(self.n, [self.n // 2], 1, longest=self.n)
        decoded = self.run(self.inputs, schedule).items()
        return max(shares_off(x, self.base[part][: len(x)]).max() for part, x in decoded)

    def differences(self, ways: Iterable[Schedule], share: float) -> list[Difference]:
        """Each schedule's first wrong part. If there is none, any error of the model is raised."""
        errors = []
        differences = []
        for way in dict.fromkeys(ways):
            try:
                calls = call_by_call(partial(self.harness.advance, self.inputs), way)
            except CallFailed as error:
                errors.append(error)
                continue
            for part, right in self.base.items():
                pieces = [x[part] for x in calls]
                if found := first_difference(way, pieces, right, share, self.atol):
                    differences.append(replace(found, part=part))
                    break
        if errors and not differences:
            raise errors[0]
        return differences

    def cause(self, found: Difference) -> list[str]:
        """Which inputs a layer's first wrong output has lost or gained under that schedule."""
        if found.part in (EMBEDDING, FINAL):
            return []
        k, i, cols = found.part, found.position, self.positions
        reach = support((self.masks or self.blocks)[k], self.n, i)
        if self.n * len(found.schedule) > MOST_CALLS_FOR_A_CAUSE:
            cols = cols[np.abs(cols - reach[-1, 0]) <= NEAR_THE_EDGE]
        every_layer = range(len(self.blocks))
        moves = self.moves(every_layer, cols, found.schedule)[k][i]
        due = self.moves(every_layer, cols, self.one_pass)[k][i] / self.rounding(k)[i]
        return schedules.lost_or_leaked(i, cols, holds(reach, cols), moves, due)


def _wrong(found: dict[int, Found]) -> list[int]:
    return [k for k, own in found.items() if own.wrong]


def _layer_lines(found: dict[int, Found], meant: dict[int, Block], where: str = "") -> list[str]:
    """The first layer that is wrong, in full."""
    if not (wrong := _wrong(found)):
        return []
    first, *others = wrong
    title = f"layer {first} does not have the reach of {stack_text(meant[first])}{where}"
    if others:
        title += f" (wrong too: layer {', '.join(map(str, others))})"
    return [title, *fault_lines(found[first]), *behaviour_lines(found[first], meant[first])]


def _of_a_state(expected: Expected, sizes: Floats) -> Found:
    """Past a short convolution a state may be below rounding at once, which looks like a cut.

    So its missing pairs are a fault only if no earlier input moves anything.
    """
    mixes = np.tril(sizes, -1).any()
    return Found(expected, sizes, cut=expected.pairs & (sizes == 0) & ~mixes)
