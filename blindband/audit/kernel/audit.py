"""Hold an attention kernel against a layer, in every batch row and head.

With a one-hot v, a kernel's output is its weights. They are read a block of keys at a time, and no
block is kept. The checks that can name a cause come first:

    at k = 0    a weight is zero just where the layer masks its key       zeros.py, bias.py
    on noise    each row is made from its own q, and its own keys         dependence.py
                the caller's arrays give what copies of them give         layout.py
                the outputs and weights equal an independent answer       answer.py
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np

from ...core.arrays import Array
from ...core.intervals import Ints
from ...core.layers import Attention
from ...describe import stack_text
from ...read.arguments import StackLike, layers_of
from ..messages import failure, paragraph
from ..precision import FLOAT32, ROUNDINGS, Precision
from .allowed import Allowed
from .answer import Plain, Reference, fitting_scale, output_lines, worst_weight
from .bias import Bias, counted_twice
from .calls import Kernel, KernelFunction
from .dependence import LOUD, Sources
from .layout import layout_faults, reads_nan
from .noise import Noise, draw_noise, measured_precision, score_spread
from .zeros import Zeros

FEWEST_QUERIES = 256  # that are compared with plain attention, where inputs= asks for a sample


def assert_kernel(
    kernel: KernelFunction,
    q: Array,
    k: Array,
    v: Array,
    layer: StackLike,
    *,
    segments: Array = None,
    inputs: Iterable[int] | None = None,
    lengths: Array = None,
    reference: KernelFunction | None = None,
) -> None:
    """Raise an AssertionError that names the fault, unless each head is a softmax over the keys
    that the layer allows. Warn if it differs from plain attention; or, given reference(q, k, v),
    raise if it differs from that."""
    __tracebackhide__ = True
    box = Kernel(kernel, q, k, v)
    other = None if reference is None else Kernel(reference, q, k, v, name="the reference")
    one, *others = layers_of(layer)
    if others or not isinstance(one, Attention):
        raise ValueError("a kernel is one Window, Full, Chunk or Mask; assert_reach takes stacks")
    keys = box.keys_to_try(inputs)
    allowed = Allowed(box, one, segments, lengths)
    box.ignored = ~allowed.live_queries()
    if box.ignored.all():
        raise ValueError("every query is padding or allowed no key, so there is nothing to check")
    if len(keys) < box.n:
        keys = np.union1d(keys, allowed.edge_keys())

    size_of_k = 1.0
    if other:  # its scale may be any, and faults show best in scores of about 1
        other.ignored = box.ignored
        noise = draw_noise(other, np.random.default_rng(0))
        size_of_k /= score_spread(other, noise, allowed.recent_keys())

    audit = KernelAudit(allowed, keys, size_of_k)
    audit.check_structure()
    if other:
        audit.check_against(other)
    else:
        audit.compare_with_plain_attention()
    for caveat in audit.caveats():
        warnings.warn(caveat, stacklevel=2)


class KernelAudit:
    def __init__(self, allowed: Allowed, keys: Ints, size_of_k: float) -> None:
        self.box = allowed.box
        self.allowed = allowed
        self.keys = keys
        self.is_read = np.zeros(self.box.n, dtype=bool)  # of those keys, by any query
        rng = np.random.default_rng(0)
        self.noise = draw_noise(self.box, rng, size_of_k)
        self.precision = measured_precision(self.box, self.noise)
        self.bias = Bias(self.box, self.precision)
        self.zeros = Zeros(allowed, keys, self.bias)
        self.sources = Sources(allowed, self.noise, self.precision, rng)
        self.notes: list[str] = []

    def _fail_on(self, lines: list[str]) -> None:
        __tracebackhide__ = True
        if lines:
            title = f"the kernel does not behave as {stack_text([self.allowed.layer])}"
            raise failure([title, *lines])

    def check_structure(self) -> None:
        """The first check that fails has the plainest cause."""
        __tracebackhide__ = True
        self._read_weights_at_zero()
        self._fail_on(
            self.zeros.faults()
            or counted_twice(self.box, self.keys, self.bias)
            or self.sources.foreign_values()
            or self.sources.unread_queries(self.bias)
            or self.sources.misplaced_keys()
            or self.sources.masked_keys()
            or self.sources.foreign_queries()
        )
        if reads_nan(self.allowed):
            self.notes.append(
                "q, k or v holds a NaN or infinity that is read, so your own arrays were not tried"
            )
        else:
            self._fail_on(layout_faults(self.allowed, self.precision))

    def _read_weights_at_zero(self) -> None:
        box = self.box
        if self.noise.output.any() and not np.nan_to_num(box(0.0, 0.0, 1)).any():
            raise ValueError(
                "at k = 0 every weight is 0 or NaN, so this is not a softmax: check it with"
                " assert_reach"
            )
        for block in box.blocks(self.keys):
            weights = box.finite(box.weights(0.0, 0.0, block))
            for head, pairs, distance in self.allowed.by_head(block):
                self.is_read[block] |= pairs.any(axis=0)
                self.zeros.add(head, weights[head], pairs, distance)
                self.bias.add(head, weights[head], pairs, distance)

    def check_against(self, other: Kernel) -> None:
        """A difference fails, unless the kernel's own rounding is coarse enough to explain it."""
        __tracebackhide__ = True
        ours, theirs = self.precision, measured_precision(other, self.noise)
        # Two right functions may round a RoPE angle or a bias apart, and those grow with n.
        eps = max(ours.eps, theirs.eps, self.box.n * FLOAT32.eps / ROUNDINGS)
        measured = replace(ours, eps=eps, floor=max(ours.floor, theirs.floor))
        # Where a norm undoes the size of k, scores stay large, and so does their rounding.
        times = max(1.0, score_spread(other, self.noise, self.allowed.recent_keys()))

        reference = partial(Reference, other)
        if not (lines := self._differences(reference, measured.in_16_bits().coarser(times))):
            return
        title = "on random q, k and v, the kernel differs from the reference"
        if measured == measured.in_16_bits():
            raise failure([title, *lines])
        if faults := self._differences(reference, measured.coarser(times)):
            raise failure([title, *faults])
        self.notes.append(paragraph([title, *lines, "that may be rounding, to under 16 bits"]))

    def compare_with_plain_attention(self) -> None:
        """It takes the same share of the queries as was tried of the keys."""
        __tracebackhide__ = True
        box, precision = self.box, self.precision.in_16_bits()
        if self.noise.k.shape[3] != box.key_width:
            self.notes.append("q and k differ in width, so to check the values, pass reference=")
            return
        count = max(FEWEST_QUERIES, box.queries * len(self.keys) // box.n)
        queries = np.unique(np.linspace(0, box.queries - 1, count).round().astype(np.int64))
        usual = box.key_width**-0.5
        plain = partial(Plain, self.allowed, queries=queries, scale=usual)
        if not (lines := self._differences(plain, precision)):
            return
        if (scale := fitting_scale(plain(self.noise), precision)) is not None:
            lines.append(f"a scale of {scale:.3g} fits, where 1/sqrt(D) is {usual:.3g}")
        title = "on random q, k and v, the kernel differs from softmax(q k^T / sqrt(D)) v"
        advice = "if that is meant, as with a bias, a sink logit, a cap or RoPE, pass reference="
        self.notes.append(paragraph([title, *lines, advice]))

    def _differences(
        self, answer_for: Callable[[Noise], Plain | Reference], precision: Precision
    ) -> list[str]:
        __tracebackhide__ = True
        box, noise = self.box, self.noise
        answer = answer_for(noise)
        lines = output_lines(noise, answer, precision)
        if worst := worst_weight(box, noise, answer, np.flatnonzero(self.is_read), precision):
            self._fail_on(self.sources.unread_key(worst.row, worst.key, self.bias))
            b, h, query = worst.row
            lines.append(
                f"batch row {b}, head {h}: query {query}'s weight on key {worst.key} is"
                f" {worst.weight:.4g}, expected {worst.expected:.4g}"
            )
        if lines:
            sums = box(noise.q, noise.k, 1)[~box.ignored, 0]
            ends = dict.fromkeys(f"{x:.3g}" for x in (sums.min(), sums.max()))
            return [*lines, f"each query's weights sum to {' to '.join(ends)}"]

        # Some faults, such as a clip or an overflow, need large scores.
        q = LOUD * noise.q
        loud = replace(noise, q=q, output=box(q, noise.k, noise.v))
        lines = output_lines(loud, answer_for(loud), precision.coarser(LOUD))
        return [f"with scores {LOUD} times as large, {line}" for line in lines]

    def caveats(self) -> list[str]:
        """What a pass leaves in doubt."""
        caveats = [*self.notes, *self.zeros.caveats(), self.sources.masked_values()]
        if len(idle := np.flatnonzero(self.box.ignored.all(axis=(1, 2)))):
            caveats.append(
                f"batch row {', '.join(map(str, idle))} was not checked: all its queries are"
                " padding or allowed no key. If they follow each row's own keys, pass lengths="
            )
        return [caveat for caveat in caveats if caveat]
