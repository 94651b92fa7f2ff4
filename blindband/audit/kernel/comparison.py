"""The kernel beside an independent answer: on noise, on the caller's arrays, and on far scores.

On noise, each key's weight is compared too. One key among thousands is lost in an output's
rounding, but not in that of its own weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...core.arrays import least_number
from ...core.intervals import Bools, Floats, Ints, runs
from ...describe import spans_text
from ..messages import paragraph
from ..precision import FLOAT32, ROUNDINGS, Precision, shares_off, sizes_of
from .allowed import Allowed
from .answer import Plain, Reference, fitting_scale
from .calls import Kernel, Row, first_index, row_text
from .noise import LOUD, Sample, jiggled, measured_precision, score_spread, shifted

Slack = float | Floats  # a share of an output's size, for all rows or for each
PAIRS_A_HEAD = 2**25  # that plain attention scores where inputs= asks for a sample: about a second
FAR_SCORE = 120  # float32 holds neither exp(120) nor exp(-120)
JIGGLES = 8  # so many that two keys are all but sure to be moved apart in one of them


@dataclass(frozen=True)
class Mismatch:
    lines: list[str]
    row: Row  # where it is largest
    key: int | None = None  # whose weight is wrong there, if weights were compared
    may_be_rounding: bool = False  # of a kernel that computes in under 16 bits


class Comparison:
    def __init__(
        self, allowed: Allowed, reference: Kernel | None, noise: Sample, precision: Precision
    ) -> None:
        self.box = box = allowed.box
        self.allowed = allowed
        self.reference = reference
        self.name = "the reference" if reference else "softmax(q k^T / sqrt(D)) v"
        self.noise = noise
        self.precision = precision
        self.queries = np.arange(box.queries)
        self.spread = 1.0  # of the scores on noise; their rounding grows with it
        self.notes: list[str] = []
        if reference:
            theirs = measured_precision(reference, noise)
            # Two right functions may round a RoPE angle or a bias apart, and those grow with n.
            eps = max(precision.eps, theirs.eps, box.n * FLOAT32.eps / ROUNDINGS)
            self.precision = replace(precision, eps=eps, floor=max(precision.floor, theirs.floor))
            # Where a norm undoes the size of k, scores stay large.
            self.spread = max(1.0, score_spread(reference, noise, allowed.recent_keys()))

    def thin_out_queries(self, keys_tried: int) -> None:
        """Plain attention is slow, so it takes the same share of the queries as of the keys."""
        box = self.box
        count = max(box.queries * keys_tried // box.n, PAIRS_A_HEAD // self.allowed.width, 1)
        if count < box.queries and not self.reference:
            self.queries = np.linspace(box.queries - 1, 0, count).astype(np.int64)[::-1]
            self.notes.append(
                f"with inputs=, only {count:,} of {box.queries:,} queries were compared with plain"
                " attention: to compare them all, pass reference="
            )

    def _answer(self, sample: Sample) -> Plain | Reference:
        if self.reference:
            return Reference(self.reference, sample)
        return Plain(self.allowed, sample, self.queries, self.box.key_width**-0.5)

    def _beyond_rounding(self, compare: Callable[[Precision], Mismatch | None]) -> Mismatch | None:
        """Tolerate 16-bit rounding at most, and mark what coarser rounding could explain."""
        found = compare(self.precision.in_16_bits())
        if found and self.reference and self.precision != self.precision.in_16_bits():
            return compare(self.precision) or replace(found, may_be_rounding=True)
        return found

    def on_noise(self, keys: Ints) -> Mismatch | None:
        """The outputs, the weights on these keys, and then the outputs for larger scores."""
        noise = self.noise

        def compare(precision: Precision) -> Mismatch | None:
            precision = replace(precision, eps=self.spread * precision.eps)
            answer, slack = self._answer(noise), ROUNDINGS * precision.eps
            outputs = self._wrong_outputs(self.box(*noise), answer.output, slack)
            weight = self._wrong_weight(answer, keys, precision)
            if found := weight or outputs:
                lines = [line for x in (outputs, weight) if x for line in x.lines]
                return replace(found, lines=[*lines, *self._hints(answer, precision)])

            loud = noise._replace(q=LOUD * noise.q)  # for a fault such as a clip
            expected = self._answer(loud).output
            if self.reference:
                self.reference.finite(expected, "random q, k and v")
            found = self._wrong_outputs(self.box(*loud), expected, LOUD * slack)
            when = f"with scores {LOUD} times as large"
            return found and replace(found, lines=[f"{when}, {found.lines[0]}"])

        return self._beyond_rounding(compare)

    def on_any(self, sample: Sample, inputs: str) -> Mismatch | None:
        """The outputs alone, for arrays whose scores and values may be of any size."""
        expected = self._answer(sample).output
        if not np.isfinite(expected).all():
            self.notes.append(f"{self.name} is NaN or infinite for {inputs}, so none was compared")
            return None
        # Weights under the floor may be lost, and so may outputs under their type's least number.
        lost = self.precision.floor * self.box.n * float(np.median(np.abs(sample.v)))
        lost += least_number(self.box.arrays[2])
        outputs = self.box(*sample)

        def compare(precision: Precision) -> Mismatch | None:
            slack = ROUNDINGS * (precision.eps + lost / sizes_of(expected))
            if not self._wrong_outputs(outputs, expected, slack):
                return None
            # Kernel and answer may each be as far from the truth as a rounding of k and v takes it.
            sway = self._sway(sample, expected, precision.eps)
            return self._wrong_outputs(outputs, expected, slack + 2 * sway)

        return self._beyond_rounding(compare)

    def _sway(self, sample: Sample, expected: Floats, eps: float) -> Floats:
        """How far each row of the answer moves when k and v are changed by about a rounding.

        That is far where large scores nearly tie, and no distance where one key has all the weight.
        """
        rng, sway = np.random.default_rng(0), np.zeros(expected.shape[:3])
        for _ in range(JIGGLES):
            moves = shares_off(self._answer(jiggled(sample, eps, rng)).output, expected)
            sway = np.maximum(sway, np.nan_to_num(moves, posinf=0))
        return sway

    def on_far_scores(self, compare_values: bool) -> list[str]:
        """A warning if the softmax needs its scores to be near 0."""
        for score in (FAR_SCORE, -FAR_SCORE):
            sample, inputs = shifted(self.noise, score), f"scores near {score}"
            lines = self.box.non_finite(self.box(*sample))
            if not lines and compare_values and (found := self.on_any(sample, inputs)):
                lines = found.lines
            if lines:
                advice = "that matters only if your scores can be so large"
                title = f"with {inputs}, the kernel goes wrong: does it subtract the row's maximum?"
                return [paragraph([title, *lines, advice])]
        return []

    def _wrong_outputs(self, outputs: Floats, right: Floats, slack: Slack) -> Mismatch | None:
        """The rows that are off by more than that share of their size."""
        shares = shares_off(outputs[:, :, self.queries], right)
        wrong: Bools = shares > slack
        if not wrong.any():
            return None
        b, h, r = at = first_index(shares * wrong == shares[wrong].max())
        row = b, h, int(self.queries[r])
        off = f"off by {100 * shares[at]:.3g}% of its size"
        line = f"{row_text(row)} is {off if np.isfinite(shares[at]) else 'NaN or infinite'}"
        if wrong[b, h].sum() > 1 and len(self.queries) == self.box.queries:
            line += f"; in all, queries {spans_text(runs(wrong[b, h]))} differ"
        if (heads := wrong.any(axis=2).sum()) > 1:
            line += f" (and {heads - 1} more of {wrong[..., 0].size} heads)"
        return Mismatch([line], row)

    def _wrong_weight(
        self, answer: Plain | Reference, keys: Ints, precision: Precision
    ) -> Mismatch | None:
        """Of the weights that differ by more than rounding, the one that differs most in share."""
        box, worst, largest_share = self.box, None, 0.0
        for block in box.blocks(keys):
            weights = box.weights(self.noise.q, self.noise.k, block)
            weights = box.finite(weights, "random q and k, and a one-hot v")[:, :, self.queries]
            expected = answer.weights(block)
            larger = np.maximum(np.abs(weights), np.abs(expected))
            wrong = np.abs(weights - expected) > precision.weight_slack(larger, box.n)
            shares = np.abs(weights - expected) / np.where(wrong, larger, np.inf)
            if shares.max() > largest_share:
                largest_share = shares.max()
                b, h, r, c = at = first_index(shares == largest_share)
                row, key = (b, h, int(self.queries[r])), int(block[c])
                line = f"weight on key {key} is {weights[at]:.4g}, expected {expected[at]:.4g}"
                worst = Mismatch([f"{row_text(row)}'s {line}"], row, key)
        return worst

    def _hints(self, answer: Plain | Reference, precision: Precision) -> list[str]:
        """What the weights sum to; and another scale, if that is all that differs."""
        box, noise = self.box, self.noise
        sums = box(noise.q, noise.k, 1)[~box.ignored, 0]
        ends = dict.fromkeys(f"{x:.3g}" for x in (sums.min(), sums.max()))
        hints = [f"each query's weights sum to {' to '.join(ends)}"]
        if isinstance(answer, Plain) and (scale := fitting_scale(answer, precision)):
            rescaled = Plain(self.allowed, noise, self.queries, scale).output
            if not self._wrong_outputs(box(*noise), rescaled, ROUNDINGS * precision.eps):
                hints.append(f"a scale of {scale:.3g} fits, where 1/sqrt(D) is {answer.scale:.3g}")
        return hints
