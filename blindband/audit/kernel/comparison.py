"""The kernel beside an independent answer: on noise, on the caller's arrays, and on far scores.

On noise, each key's weight is compared too. One key among thousands is lost in an output's
rounding, but not in that of its own weight.
"""

from dataclasses import dataclass, replace

import numpy as np

from ...core.intervals import Bools, Floats, Ints, runs
from ...describe import spans_text
from ..inputs import non_finite_rows
from ..messages import failure, paragraph
from ..precision import CEILING, ROUNDINGS, shares_off
from .answer import Answers, Plain, Reference, fitting_scale
from .calls import Kernel, Row, first_index, rows_text
from .noise import HIGH_SCORE, LOUD, NOISE, Sample, overflows, shifted
from .slack import Slack

__tracebackhide__ = True  # pytest shows the caller's line, not ours

OWN, ONE_HOT = "your own arrays", "random q and k, and a one-hot v"
LATER_CALLS = (
    "later calls are right: look for a workspace that is made lazily, or an autotuner whose trial"
    " runs add into the output"
)
FAR_SCORE = 120  # float32 holds neither exp(120) nor exp(-120)
SIGN_FLIPS = 16  # to find a row's usual size, to within about a fifth
CANCELLED = 1 / 2  # of that size. A row of 8 or more features is hardly ever so small.


@dataclass(frozen=True)
class Mismatch:
    lines: list[str]
    row: Row  # where it is largest
    key: int | None = None  # whose weight is wrong there, if weights were compared
    is_fault: bool = True  # else rounding could explain it, and it gets a warning

    def saying(self, *more: str) -> "Mismatch":
        return replace(self, lines=[*self.lines, *more])


class Comparison:
    def __init__(self, box: Kernel, answers: Answers, noise: Sample, slack: Slack) -> None:
        self.box = box
        self.answers = answers
        self.queries = answers.queries
        self.noise = noise
        self.slack = slack
        self.notes: list[str] = []

    def report(self, found: Mismatch | None) -> None:
        if not found:
            return
        if not found.is_fault:
            advice = "rounding could explain that, and so could a fault: try more precision"
            self.notes.append(paragraph([*found.lines, advice]))
            return
        if not self.answers.reference:
            found = found.saying(
                "if that is meant, as with ALiBi, RoPE, a soft cap, a sink logit or another scale,"
                " pass reference=, a function of q, k and v that gives the right output"
            )
        raise failure(found.lines)

    def report_first_call(self, found: Mismatch | None) -> None:
        """Once later calls on the same arrays are known to pass."""
        if not found:
            return
        title, *lines = found.lines
        found = replace(found, lines=[f"in its first call, {title}", *lines])
        if found.is_fault:
            raise failure([*found.lines, LATER_CALLS])
        self.report(found)

    def on_noise(self, keys: Ints) -> Mismatch | None:
        """The outputs, the weights on these keys, and then the outputs for other scores."""
        answer = self.answers.to(self.noise)
        found = self._wrong_outputs(self.noise, answer.output, NOISE)
        if weight := self._wrong_weight(answer, keys):
            first_lines = found.lines if found else [self._title(NOISE)]
            found = replace(weight, lines=[*first_lines, *weight.lines])
        if found and found.is_fault:
            return found.saying(*self._hints(answer))

        findings = [x for x in (found, self._on_low_scores(), self._on_loud_scores()) if x]
        return max(findings, key=lambda x: x.is_fault, default=None)

    def _on_low_scores(self) -> Mismatch | None:
        """n keys drown a sink logit, unless their scores are lowered by ln n."""
        lowered = shifted(self.noise, -np.log(self.answers.allowed.key_counts()))
        return self._on_sample(lowered, f"{NOISE}, with low scores that let a sink logit show")

    def _on_loud_scores(self) -> Mismatch | None:
        """These show a clip or a cap. Code that overflows on them is left to `on_far_scores`."""
        if any(overflows(f, self.noise) for f in (self.box, self.answers.reference) if f):
            return None
        loud = self.noise._replace(q=LOUD * self.noise.q)
        return self._on_sample(loud, f"{NOISE}, with scores {LOUD} times as large")

    def _on_sample(self, sample: Sample, inputs: str) -> Mismatch | None:
        expected = self.answers.output(sample)
        if self.answers.reference:
            self.answers.reference.finite(expected, inputs)
        return self._wrong_outputs(sample, expected, inputs)

    def on_own_arrays(self, values: Sample, outputs: Floats, left_out: Bools) -> Mismatch | None:
        """`outputs` are the kernel's for the caller's very arrays, which hold these values."""
        outputs, left_out = outputs[:, :, self.queries], left_out[:, :, self.queries]
        expected = self.answers.output(values)
        if (no_answer := non_finite_rows(expected) & ~left_out).any():
            self.notes.append(
                f"{self.answers.name} is NaN or infinite for {OWN}, so these rows were not"
                f" compared: {rows_text(no_answer, self.queries)}"
            )
        outputs[left_out | no_answer] = expected[left_out | no_answer] = 0

        found = self._judged(values, outputs, expected, OWN)
        if found and found.is_fault:
            return found
        return self._past_the_ceiling(values, outputs, expected) or found

    def _past_the_ceiling(
        self, values: Sample, outputs: Floats, expected: Floats
    ) -> Mismatch | None:
        """The audit's promise. It knows nothing of rounding, nor of any other row."""
        amounts, sizes = np.abs(outputs - expected).max(axis=3), np.abs(expected).max(axis=3)
        excess = amounts - self.slack.least_output
        if not (past := excess > CEILING * sizes).any():
            return None

        wrong = past & (excess > CEILING * CANCELLED * self._usual_sizes(values))
        shares = amounts / np.where(sizes > 0, sizes, amounts)  # any number is 100% from a 0
        if found := self._mismatch(shares, wrong, OWN):
            return found.saying("rounding could explain that: these arrays may need more precision")
        self.notes.append(
            f"on {OWN}, the values all but cancel in some rows, which leaves too little to hold to"
            f" {CEILING:.0%}: {rows_text(past, self.queries)}"
        )
        return None

    def _usual_sizes(self, values: Sample) -> Floats:
        """How large each row is when the sign of each key's v is drawn at random."""
        rng, squares = np.random.default_rng(0), np.zeros(1)
        for _ in range(SIGN_FLIPS):
            signs = 2 * rng.integers(2, size=(*self.box.given.keys_shape, 1), dtype=np.int8) - 1
            flipped = self.answers.output(values._replace(v=signs * values.v))
            squares = squares + np.square(flipped, dtype=np.float64)
        return np.nan_to_num(np.sqrt(squares / SIGN_FLIPS).max(axis=3), posinf=0)

    def on_far_scores(self) -> None:
        """Note it if the softmax needs its scores to be near 0."""
        caveats = map(self._far_caveat, (HIGH_SCORE, FAR_SCORE, -FAR_SCORE))
        if first := next(filter(None, caveats), ""):
            self.notes.append(first)

    def _far_caveat(self, score: int) -> str:
        sample, inputs = shifted(self.noise, score), f"scores near {score}"
        outputs = self.box(*sample)
        if not (lines := self.box.non_finite(outputs)):
            expected = self.answers.output(sample)
            if not np.isfinite(expected).all():
                return f"{self.answers.name} is NaN or infinite for {inputs}, so none was compared"
            shares = shares_off(outputs[:, :, self.queries], expected)
            found = self._mismatch(shares, self.slack.exceeded(sample, expected, shares), inputs)
            if not found:
                return ""
            _title, *lines = found.lines
        advice = "that matters only if your scores can be so large"
        return paragraph([f"with {inputs}, the kernel goes wrong", *lines, advice])

    def largest_share(self, sample: Sample) -> float:
        """How far off the worst row is, of those that have an answer."""
        shares = shares_off(self.box(*sample)[:, :, self.queries], self.answers.output(sample))
        return float(shares.max(where=np.isfinite(shares), initial=0))

    def _wrong_outputs(self, sample: Sample, expected: Floats, inputs: str) -> Mismatch | None:
        return self._judged(sample, self.box(*sample)[:, :, self.queries], expected, inputs)

    def _judged(
        self, sample: Sample, outputs: Floats, expected: Floats, inputs: str
    ) -> Mismatch | None:
        """The rows that rounding cannot explain; or else, those that it seldom makes."""
        shares = shares_off(outputs, expected)
        if found := self._mismatch(shares, self.slack.exceeded(sample, expected, shares), inputs):
            return found
        found = self._mismatch(shares, self.slack.unusual(sample, expected, shares), inputs)
        return found and replace(found, is_fault=False)

    def _title(self, inputs: str) -> str:
        return f"on {inputs}, the kernel differs from {self.answers.name}"

    def _mismatch(self, shares: Floats, wrong: Bools, inputs: str) -> Mismatch | None:
        """The wrong row that is off by the largest share, and a count of the others."""
        if not wrong.any():
            return None
        b, h, r = at = first_index(wrong & (shares == shares[wrong].max()))
        row = b, h, int(self.queries[r])
        off = f"off by {100 * shares[at]:.3g}% of its size"
        line = f"{self.box.row_text(row)} is {off if shares[at] < np.inf else 'NaN or infinite'}"
        if wrong[b, h].sum() > 1 and len(self.queries) == self.box.given.queries:
            line += f"; in all, queries {spans_text(runs(wrong[b, h]))} differ"
        if (heads := wrong.any(axis=2).sum()) > 1:
            line += f" (and {heads - 1} more of {wrong[..., 0].size} heads)"
        return Mismatch([self._title(inputs), line], row)

    def _wrong_weight(self, answer: Plain | Reference, keys: Ints) -> Mismatch | None:
        """Of the weights that differ by more than rounding, the one that differs most in share."""
        box, worst, largest_share = self.box, None, 0.0
        for block in box.given.blocks(keys):
            weights = box.weights(self.noise.q, self.noise.k, block)
            weights = box.finite(weights, ONE_HOT)[:, :, self.queries]
            expected = answer.weights(block)
            if self.answers.reference:
                self.answers.reference.finite(expected, ONE_HOT)
            larger = np.maximum(np.abs(weights), np.abs(expected))
            wrong = np.abs(weights - expected) > self.slack.of_weights(larger)
            shares = np.abs(weights - expected) / np.where(wrong, larger, np.inf)
            if shares.max() > largest_share:
                largest_share = shares.max()
                b, h, r, c = at = first_index(shares == largest_share)
                row, key = (b, h, int(self.queries[r])), int(block[c])
                line = f"gives key {key} a weight of {weights[at]:.4g}, expected {expected[at]:.4g}"
                worst = Mismatch([f"{box.row_text(row)} {line}"], row, key)
        return worst

    def _hints(self, answer: Plain | Reference) -> list[str]:
        """What the weights sum to; and another scale, if that is all that differs."""
        box, noise, precision = self.box, self.noise, self.slack.precision
        sums = box.sums(noise.q, noise.k)[~box.ignored]
        ends = dict.fromkeys(f"{x:.3g}" for x in (sums.min(), sums.max()))
        hints = [f"each query's weights sum to {' to '.join(ends)}"]
        if isinstance(answer, Plain) and (scale := fitting_scale(box, answer, precision)):
            rescaled = Plain(answer.allowed, noise, self.queries, scale).output
            shares = shares_off(box(*noise)[:, :, self.queries], rescaled)
            if shares.max() <= ROUNDINGS * precision.eps:
                hints.append(f"a scale of {scale:.3g} fits, where 1/sqrt(D) is {answer.scale:.3g}")
        return hints
