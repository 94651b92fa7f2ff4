"""The kernel beside an independent answer: on noise, on the caller's arrays, and on far scores.

On noise, each key's weight is compared too. One key among thousands is lost in an output's
rounding, but not in that of its own weight.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...core.intervals import Bools, Floats, Ints, runs
from ...describe import spans_text
from ..messages import paragraph
from ..precision import FLOAT32, ROUNDINGS, Precision, shares_off
from .answer import Answers, Plain, Reference, fitting_scale
from .calls import Kernel, Row, first_index
from .noise import LOUD, Sample, measured_precision, score_spread, shifted, uses_positions
from .slack import JIGGLES_TO_BE_SURE, Slack

OWN, ONE_HOT = "your own arrays", "random q and k, and a one-hot v"
CEILING = 0.1  # of a row's largest number. On the caller's arrays, no larger difference is silent.
# Past the whole slack, a difference is not rounding. Right kernels use only a part of it:
ON_NOISE = 1 / 2  # no more than this on noise, where no scores tie
USUALLY = 1 / 4  # and seldom more than this on real arrays, so more gets a warning
NEGLIGIBLE = 1e-3  # of a row's size, or one rounding in float16: too little to warn of
FAR_SCORE = 120  # float32 holds neither exp(120) nor exp(-120)


@dataclass(frozen=True)
class Mismatch:
    lines: list[str]
    row: Row  # where it is largest
    key: int | None = None  # whose weight is wrong there, if weights were compared
    may_be_rounding: bool = False


def _joint_precisions(
    box: Kernel, reference: Kernel, noise: Sample, keys: Ints, kernels: Precision
) -> tuple[Precision, Precision]:
    """How far apart a right kernel and its reference may round: at most, and usually."""
    theirs = measured_precision(reference, noise)
    eps = max(kernels.eps, theirs.eps)
    usual = replace(kernels, eps=eps, floor=max(kernels.floor, theirs.floor))
    # In float32, the rounding of a sum may grow with n, and that of a RoPE angle does.
    most = replace(usual, eps=max(eps, box.n * FLOAT32.eps / ROUNDINGS))
    if uses_positions(reference, noise, keys, eps):  # expect as much of that as the noise shows
        apart = shares_off(box(*noise), reference(*noise)).max()
        usual = replace(usual, eps=float(np.clip(apart, eps, most.eps)))
    return most, usual


class Comparison:
    def __init__(self, answers: Answers, noise: Sample, precision: Precision) -> None:
        self.box = answers.allowed.box
        self.answers = answers
        self.queries = answers.queries
        self.noise = noise
        self.precision = precision  # a difference that this cannot explain is a fault
        self.usual = precision  # and one that this would seldom make gets a warning
        self.spread = 1.0  # of the scores on noise; a weight's rounding grows with it
        self.notes: list[str] = []
        if reference := answers.reference:
            keys = answers.allowed.recent_keys()
            self.precision, self.usual = _joint_precisions(
                self.box, reference, noise, keys, precision
            )
            # Where a norm undoes the size of k, scores stay large.
            self.spread = max(1.0, score_spread(reference, noise, keys))

    def on_noise(self, keys: Ints) -> Mismatch | None:
        """Tolerate 16-bit rounding at most, and mark what coarser rounding could explain."""
        found = self._on_noise(keys, self.precision.in_16_bits())
        if found and self.answers.reference and self.precision != self.precision.in_16_bits():
            return self._on_noise(keys, self.precision) or replace(found, may_be_rounding=True)
        return found

    def _on_noise(self, keys: Ints, precision: Precision) -> Mismatch | None:
        """The outputs, the weights on these keys, and then the outputs for larger scores."""
        answer = self.answers.to(self.noise)
        outputs = self._wrong_outputs(self.noise, answer.output, precision, ON_NOISE)
        weight = self._wrong_weight(answer, keys, precision)
        if found := weight or outputs:
            lines = [line for x in (outputs, weight) if x for line in x.lines]
            return replace(found, lines=[*lines, *self._hints(answer, precision)])

        loud = self.noise._replace(q=LOUD * self.noise.q)  # for a fault such as a clip
        expected = self.answers.output(loud)
        if self.answers.reference:
            self.answers.reference.finite(expected, "random q, k and v")
        if found := self._wrong_outputs(loud, expected, precision, ON_NOISE):
            return replace(found, lines=[f"with scores {LOUD} times as large, {found.lines[0]}"])
        return None

    def on_own_arrays(self, values: Sample, outputs: Floats) -> Mismatch | None:
        """`outputs` are the kernel's for the caller's very arrays, which hold these values."""
        expected = self._finite_answer(values, OWN)
        if expected is None:
            return None
        outputs = outputs[:, :, self.queries]
        shares = shares_off(outputs, expected)
        slack = self._slack(values, expected, self.precision)
        if found := self._mismatch(shares, slack.exceeded(shares, jiggles=JIGGLES_TO_BE_SURE)):
            return found
        found = self._past_the_ceiling(outputs, expected) or self._unusual(values, expected, shares)
        return found and replace(found, may_be_rounding=True)

    def _unusual(self, values: Sample, expected: Floats, shares: Floats) -> Mismatch | None:
        """The rows that are off by more than right kernels' usually are."""
        notable = np.where(shares > NEGLIGIBLE, shares, 0.0)
        if not notable.any():
            return None
        slack = self._slack(values, expected, self.usual)
        return self._mismatch(shares, slack.exceeded(notable, USUALLY))

    def _past_the_ceiling(self, outputs: Floats, expected: Floats) -> Mismatch | None:
        """The audit's promise. It knows nothing of rounding, nor of any other row."""
        amounts, sizes = np.abs(outputs - expected).max(axis=3), np.abs(expected).max(axis=3)
        shares = amounts / np.where(sizes > 0, sizes, amounts)  # any number is 100% from a 0
        return self._mismatch(shares, amounts > CEILING * sizes)

    def on_far_scores(self, compare_values: bool) -> list[str]:
        """A warning if the softmax needs its scores to be near 0."""
        for score in (FAR_SCORE, -FAR_SCORE):
            sample, inputs = shifted(self.noise, score), f"scores near {score}"
            lines = self.box.non_finite(self.box(*sample))
            expected = self._finite_answer(sample, inputs) if compare_values and not lines else None
            if expected is not None:
                found = self._wrong_outputs(sample, expected, self.precision.in_16_bits())
                lines = found.lines if found else []
            if lines:
                advice = "that matters only if your scores can be so large"
                return [paragraph([f"with {inputs}, the kernel goes wrong", *lines, advice])]
        return []

    def _finite_answer(self, sample: Sample, inputs: str) -> Floats | None:
        expected = self.answers.output(sample)
        if np.isfinite(expected).all():
            return expected
        name = self.answers.name
        self.notes.append(f"{name} is NaN or infinite for {inputs}, so none was compared")
        return None

    def _slack(self, sample: Sample, expected: Floats, precision: Precision) -> Slack:
        return Slack(self.answers.allowed, self.answers.output, sample, expected, precision)

    def _wrong_outputs(
        self, sample: Sample, expected: Floats, precision: Precision, part: float = 1
    ) -> Mismatch | None:
        """The rows that are off by more than that part of the slack."""
        shares = shares_off(self.box(*sample)[:, :, self.queries], expected)
        slack = self._slack(sample, expected, precision)
        return self._mismatch(shares, slack.exceeded(shares, part))

    def _mismatch(self, shares: Floats, wrong: Bools) -> Mismatch | None:
        """The wrong row that is off by the largest share, and a count of the others."""
        if not wrong.any():
            return None
        b, h, r = at = first_index(wrong & (shares == shares[wrong].max()))
        row = b, h, int(self.queries[r])
        off = f"off by {100 * shares[at]:.3g}% of its size"
        line = f"{self.box.row_text(row)} is {off if shares[at] < np.inf else 'NaN or infinite'}"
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
        precision = replace(precision, eps=self.spread * precision.eps)
        for block in box.blocks(keys):
            weights = box.weights(self.noise.q, self.noise.k, block)
            weights = box.finite(weights, ONE_HOT)[:, :, self.queries]
            expected = answer.weights(block)
            if self.answers.reference:
                self.answers.reference.finite(expected, ONE_HOT)
            larger = np.maximum(np.abs(weights), np.abs(expected))
            wrong = np.abs(weights - expected) > precision.weight_slack(larger, box.n)
            shares = np.abs(weights - expected) / np.where(wrong, larger, np.inf)
            if shares.max() > largest_share:
                largest_share = shares.max()
                b, h, r, c = at = first_index(shares == largest_share)
                row, key = (b, h, int(self.queries[r])), int(block[c])
                line = f"gives key {key} a weight of {weights[at]:.4g}, expected {expected[at]:.4g}"
                worst = Mismatch([f"{box.row_text(row)} {line}"], row, key)
        return worst

    def _hints(self, answer: Plain | Reference, precision: Precision) -> list[str]:
        """What the weights sum to; and another scale, if that is all that differs."""
        box, noise = self.box, self.noise
        sums = box(noise.q, noise.k, 1)[~box.ignored, 0]
        ends = dict.fromkeys(f"{x:.3g}" for x in (sums.min(), sums.max()))
        hints = [f"each query's weights sum to {' to '.join(ends)}"]
        if isinstance(answer, Plain) and (scale := fitting_scale(answer, precision)):
            rescaled = Plain(answer.allowed, noise, self.queries, scale).output
            shares = shares_off(box(*noise)[:, :, self.queries], rescaled)
            if shares.max() <= ROUNDINGS * precision.eps:
                hints.append(f"a scale of {scale:.3g} fits, where 1/sqrt(D) is {answer.scale:.3g}")
        return hints
