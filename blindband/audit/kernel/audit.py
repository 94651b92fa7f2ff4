"""Hold an attention kernel against a layer, in every batch row and head.

With a one-hot v, a kernel's output is its weights. They are read a block of keys at a time, and no
block is kept. Of the checks that fail, the one that names the plainest cause is reported:

    at k = 0    a weight is zero just where the layer masks its key       zeros.py, bias.py
    on noise    each row is made from its own q, and its own keys         dependence.py
    as given    the caller's arrays give what copies of them give         layout.py
    on both     the outputs equal an independent answer                   comparison.py, slack.py
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...core.arrays import Array, least_number
from ...core.intervals import Ints
from ...core.layers import Attention
from ...describe import stack_text
from ...read.text import StackLike, layers_of
from ..inputs import PADDING
from ..messages import failure
from ..precision import ROUNDINGS
from .allowed import Allowed
from .answer import Answers, spread_queries
from .bias import Bias
from .calls import Kernel, KernelFunction
from .comparison import OWN, Comparison, Mismatch
from .dependence import CAUSES, Dependence
from .given import Given
from .layout import OwnArrays, output_as_given
from .noise import HALF_FROM, NOISE, Sample, draw_noise, measured_precision, score_spread
from .sampling import suspect_keys
from .slack import Slack
from .zeros import Zeros, keyless_faults

__tracebackhide__ = True  # pytest shows the caller's line, not ours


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
    that the layer allows, and equals plain attention; or reference(q, k, v), if that is given.

    If it returns, each row of the output for q, k and v that it could compare is within 10% of the
    answer, on the first call as on a later one. A warning tells of any other rows.
    """
    given = Given(q, k, v)
    one, *others = layers_of(layer)
    if others or not isinstance(one, Attention):
        raise ValueError("a kernel is one Window, Full, Chunk or Mask; assert_reach takes stacks")
    keys = given.keys_to_try(inputs)
    allowed = Allowed(given, one, segments, lengths)
    if allowed.ignored.all():
        raise ValueError("every query is padding or allowed no key, so there is nothing to check")
    box = Kernel(kernel, given, allowed.ignored, first_positions=allowed.positions[:, 0])
    other = None if reference is None else replace(box, f=reference, is_reference=True)

    with np.errstate(all="ignore"):  # what overflows is reported in its own words
        caveats = KernelAudit(box, other, allowed, keys).check()
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    allowed.refuse_if_too_short()


class KernelAudit:
    def __init__(self, box: Kernel, reference: Kernel | None, allowed: Allowed, keys: Ints) -> None:
        self.box = box
        self.reference = reference
        self.allowed = allowed
        self.given = given = box.given
        self.has_answer = bool(reference) or given.arrays[1].shape[3] == given.key_width
        self.notes: list[str] = []
        self.first_outputs = output_as_given(box)  # before any other call has warmed it up
        self.noise = draw_noise(given)
        if reference:  # its scale may be any, and faults show best in scores of about 1
            spread = score_spread(reference, self.noise, allowed.recent_keys())
            self.noise = draw_noise(given, size_of_k=1 / spread)
        self.precision = measured_precision(box, self.noise)
        self.keys = keys if len(keys) == given.n else self._with_edges_and_suspects(keys)
        self.bias = Bias(box, self.keys, self.precision)
        self.zeros = Zeros(box, allowed, self.bias)
        self.dependence = Dependence(box, allowed, self.noise, self.bias)

    def _with_edges_and_suspects(self, keys: Ints) -> Ints:
        keys = np.union1d(keys, self.allowed.edge_keys())
        if not self.has_answer:
            return keys
        suspects = suspect_keys(self.box, self.allowed, self.reference, self.noise, self.precision)
        return np.union1d(keys, suspects)

    def _fail_on(self, lines: list[str]) -> None:
        if lines:
            title = f"the kernel does not behave as {stack_text([self.allowed.layer])}"
            raise failure([title, *lines])

    def check(self) -> list[str]:
        """Raises at the first fault. Returns what a pass leaves in doubt."""
        read_keys = self._read_weights_at_zero()
        self._fail_on(self.zeros.faults())
        self._fail_on(keyless_faults(self.box, self.allowed, self.noise))
        if not self.has_answer:
            self._check_dependence(None)
            self._own_arrays()
            raise ValueError(
                "q and k differ in width, so plain attention gives no answer: pass reference="
            )

        answers = Answers(self.allowed, self.reference, self._queries_to_compare())
        slack = Slack(self.box, answers, self.noise, self.precision)
        comparison = Comparison(self.box, answers, self.noise, slack)
        found = comparison.on_noise(read_keys)
        self._check_dependence(found)
        comparison.report(found)

        self._compare_own_arrays(comparison)
        comparison.on_far_scores()
        return [
            *self.notes,
            *dict.fromkeys(comparison.notes),  # the first call may repeat a later one's
            *self._idle_rows(),
            *self.zeros.caveats(),
            *self.dependence.masked_values(),
        ]

    def _queries_to_compare(self) -> Ints:
        """Plain attention is slow, so it takes the same share of the queries as of the keys."""
        given = self.given
        fewest = given.queries if self.reference else given.queries * len(self.keys) // given.n
        queries = spread_queries(given, self.allowed.width, fewest)
        if len(queries) < given.queries:
            self.notes.append(
                f"with inputs=, only {len(queries):,} of {given.queries:,} queries were compared"
                " with plain attention: to compare them all, pass reference="
            )
        return queries

    def _check_dependence(self, found: Mismatch | None) -> None:
        """`found` is how the kernel differs from the answer on noise, if it does."""
        self._fail_on(self._cause(differs=bool(found)))
        self._fail_on(self.dependence.masked_keys(found.row if found else None))
        if found and found.key is not None:
            self._fail_on(self.dependence.unread_key(found.row, found.key))

    def _own_arrays(self) -> OwnArrays:
        own = OwnArrays(self.box, self.allowed)
        self._fail_on(own.layout_faults(self.precision))
        self._fail_on(keyless_faults(self.box, self.allowed, own.values))
        return own

    def _compare_own_arrays(self, comparison: Comparison) -> None:
        own = self._own_arrays()
        comparison.report(comparison.on_own_arrays(own.values, own.outputs, own.reads_nan))
        first = own.unspoilt(self.first_outputs)
        if not np.array_equal(first, own.outputs):
            comparison.report_first_call(comparison.on_own_arrays(own.values, first, own.reads_nan))
        self.notes += own.caveats() + self._coarse_rounding(comparison, own.values)

    def _coarse_rounding(self, comparison: Comparison, values: Sample) -> list[str]:
        """A kernel is judged by how it rounds. That is news if its types promise much better."""
        promised = ROUNDINGS * self.box.eps_of_types
        if self.precision.eps < max(promised, HALF_FROM):
            return []
        # Among very many keys, float16 itself holds a weight of 1/n to few bits.
        of_small_weights = min(self.given.n * least_number(self.box.output_type), promised)
        on_noise, on_own = map(comparison.largest_share, (self.noise, values))
        if max(on_noise, on_own) < max(of_small_weights, HALF_FROM):
            return []
        kind = self.box.output_type.dtype
        return [
            f"the kernel returns {kind}, but rounds as a coarser type does, and was judged as"
            f" one. Its rows are up to {100 * on_noise:.2g}% off on {NOISE}, and"
            f" {100 * on_own:.2g}% on {OWN}"
        ]

    def _idle_rows(self) -> list[str]:
        idle = np.flatnonzero(self.allowed.padding.all(axis=(1, 2)))
        if not len(idle):
            return []
        note = f"batch row {', '.join(map(str, idle))} was not checked: all its queries are padding"
        if (self.allowed.ids[idle] != PADDING).any():
            note += ". If they follow each row's own keys, pass lengths="
        return [note]

    def _read_weights_at_zero(self) -> Ints:
        """Returns those of the keys tried that some query may read."""
        box, is_read = self.box, np.zeros(self.given.n, dtype=bool)
        # If the reference has weights there, the kernel's lack of them is a fault.
        functions = filter(None, (box, self.reference))
        has_weights = any(np.nan_to_num(f.sums(0.0, 0.0)).any() for f in functions)
        if self.dependence.output.any() and not has_weights:
            raise ValueError(
                "at k = 0 every weight is 0 or NaN, so this is not a softmax: check it with"
                " assert_reach"
            )
        for block in self.given.blocks(self.keys):
            weights = box.finite(box.weights(0.0, 0.0, block), "q = k = 0")
            for head, pairs in self.allowed.by_head(np.arange(self.given.queries), block):
                b, h = head
                if h == 0:  # the other heads have the same positions
                    positions = self.allowed.positions[b]
                    distance = np.abs(np.subtract.outer(positions, block, dtype=np.int32))
                is_read[block] |= pairs.any(axis=0)
                self.zeros.add(head, weights[head], pairs, distance)
                self.bias.add(head, weights[head], pairs, distance)
        return np.flatnonzero(is_read)

    def _cause(self, differs: bool) -> list[str]:
        """The first rule of plain attention that the kernel breaks, and its reference does not.
        A kernel that is its own reference is held to every rule.

        Beside an equal reference, only a leak from another row or head can be left: it is found by
        exact zeros, so it shows where it is too faint for a comparison.
        """
        other = None if self.reference and self.reference.is_same(self.box) else self.reference
        for check in CAUSES if differs or not other else [Dependence.foreign_values]:
            lines = check(self.dependence)
            if lines and not (
                other and check(Dependence(other, self.allowed, self.noise, self.bias))
            ):
                return lines
        return []
