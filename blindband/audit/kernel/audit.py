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

import numpy as np

from ...core.arrays import Array
from ...core.intervals import Ints
from ...core.layers import Attention
from ...describe import stack_text
from ...read.text import StackLike, layers_of
from ..inputs import PADDING
from ..messages import failure, paragraph
from .allowed import Allowed
from .answer import Answers, spread_queries
from .bias import Bias
from .calls import Kernel, KernelFunction
from .comparison import OWN, Comparison, Mismatch
from .dependence import CAUSES, Dependence
from .layout import finite_values, layout_faults, output_as_given, reads_nan
from .noise import draw_noise, measured_precision, score_spread
from .sampling import suspect_keys
from .zeros import Zeros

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
    that the layer allows. Warn if it differs from plain attention; or, given reference(q, k, v),
    raise if it differs from that.

    If it neither raises nor warns, each row of the output for q, k and v is within 10% of the
    answer.
    """
    box = Kernel(kernel, q, k, v, is_reference=False)
    other = None if reference is None else Kernel(reference, q, k, v, is_reference=True)
    one, *others = layers_of(layer)
    if others or not isinstance(one, Attention):
        raise ValueError("a kernel is one Window, Full, Chunk or Mask; assert_reach takes stacks")
    keys = box.keys_to_try(inputs)
    allowed = Allowed(box, one, segments, lengths)
    box.ignored, box.first_positions = ~allowed.live_queries(), allowed.positions[:, 0]
    if box.ignored.all():
        raise ValueError("every query is padding or allowed no key, so there is nothing to check")

    with np.errstate(all="ignore"):  # what overflows is reported in its own words
        caveats = KernelAudit(allowed, keys, other).check()
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    allowed.refuse_if_too_short()


class KernelAudit:
    def __init__(self, allowed: Allowed, keys: Ints, reference: Kernel | None) -> None:
        self.box = box = allowed.box
        self.allowed = allowed
        self.reference = reference
        self.has_answer = bool(reference) or box.arrays[1].shape[3] == box.key_width
        self.notes: list[str] = []
        self.noise = draw_noise(box)
        if reference:  # its scale may be any, and faults show best in scores of about 1
            reference.ignored, reference.first_positions = box.ignored, box.first_positions
            spread = score_spread(reference, self.noise, allowed.recent_keys())
            self.noise = draw_noise(box, size_of_k=1 / spread)
        self.precision = measured_precision(box, self.noise)
        self.keys = keys if len(keys) == box.n else self._with_edges_and_suspects(keys)
        self.bias = Bias(box, self.keys, self.precision)
        self.zeros = Zeros(allowed, self.bias)
        self.dependence = Dependence(box, allowed, self.noise, self.bias)

    def _with_edges_and_suspects(self, keys: Ints) -> Ints:
        keys = np.union1d(keys, self.allowed.edge_keys())
        if not self.has_answer:
            return keys
        suspects = suspect_keys(self.allowed, self.reference, self.noise, self.precision)
        return np.union1d(keys, suspects)

    def _fail_on(self, lines: list[str]) -> None:
        if lines:
            title = f"the kernel does not behave as {stack_text([self.allowed.layer])}"
            raise failure([title, *lines])

    def check(self) -> list[str]:
        """Raises at the first fault. Returns what a pass leaves in doubt."""
        read_keys = self._read_weights_at_zero()
        self._fail_on(self.zeros.faults())

        answers = Answers(self.allowed, self.reference, self._queries_to_compare())
        comparison = Comparison(answers, self.noise, self.precision)
        compare_values = self._check_on_noise(comparison, read_keys)
        self._check_own_arrays(comparison, compare_values)
        self.notes += comparison.on_far_scores(compare_values) + comparison.notes
        self._note_idle_rows()
        return [*self.notes, *self.zeros.caveats(), *self.dependence.masked_values()]

    def _queries_to_compare(self) -> Ints:
        """Plain attention is slow, so it takes the same share of the queries as of the keys."""
        box = self.box
        fewest = box.queries if self.reference else box.queries * len(self.keys) // box.n
        queries = spread_queries(box, self.allowed.width, fewest)
        if len(queries) < box.queries:
            self.notes.append(
                f"with inputs=, only {len(queries):,} of {box.queries:,} queries were compared with"
                " plain attention: to compare them all, pass reference="
            )
        return queries

    def _check_on_noise(self, comparison: Comparison, keys: Ints) -> bool:
        """Returns whether to compare on other arrays too: a difference is said only once."""
        if not self.has_answer:
            self.notes.append("q and k differ in width, so to check the values, pass reference=")
        found = comparison.on_noise(keys) if self.has_answer else None
        self._fail_on(self._cause(equals_reference=bool(self.reference) and not found))
        self._fail_on(self.dependence.masked_keys(found.row if found else None))
        if found and found.key is not None:
            self._fail_on(self.dependence.unread_key(found.row, found.key))
        self._report(
            found, f"on random q, k and v, the kernel differs from {comparison.answers.name}"
        )
        return self.has_answer and (not found or found.may_be_rounding)

    def _check_own_arrays(self, comparison: Comparison, compare_values: bool) -> None:
        if reads_nan(self.allowed):
            self.notes.append(f"{OWN} were not tried, as a query reads a NaN or infinity in them")
            return
        values, outputs = finite_values(self.box), output_as_given(self.box)
        self._fail_on(layout_faults(self.box, values, outputs, self.precision))
        found = comparison.on_own_arrays(values, outputs) if compare_values else None
        self._report(found, f"on {OWN}, the kernel differs from {comparison.answers.name}")

    def _report(self, found: Mismatch | None, title: str) -> None:
        """A difference from a reference is a fault. One from plain attention may be meant."""
        if not found:
            return
        if found.may_be_rounding:
            advice = "rounding could explain that, and so could a fault: try more precision"
        elif not self.reference:
            advice = "if that is meant, pass reference="
        else:
            raise failure([title, *found.lines])
        self.notes.append(paragraph([title, *found.lines, advice]))

    def _note_idle_rows(self) -> None:
        idle = np.flatnonzero(self.box.ignored.all(axis=(1, 2)))
        if not len(idle):
            return
        note = f"batch row {', '.join(map(str, idle))} was not checked: all its queries are padding"
        note += " or allowed no key"
        if (self.allowed.ids[idle] != PADDING).any():
            note += ". If they follow each row's own keys, pass lengths="
        self.notes.append(note)

    def _read_weights_at_zero(self) -> Ints:
        """Returns those of the keys tried that some query may read."""
        box, is_read = self.box, np.zeros(self.box.n, dtype=bool)
        # If the reference has weights there, the kernel's lack of them is a fault.
        functions = filter(None, (box, self.reference))
        has_weights = any(np.nan_to_num(f(0.0, 0.0, 1)).any() for f in functions)
        if self.dependence.output.any() and not has_weights:
            raise ValueError(
                "at k = 0 every weight is 0 or NaN, so this is not a softmax: check it with"
                " assert_reach"
            )
        for block in box.blocks(self.keys):
            weights = box.finite(box.weights(0.0, 0.0, block), "q = k = 0")
            for head, pairs in self.allowed.by_head(np.arange(box.queries), block):
                b, h = head
                if h == 0:  # the other heads have the same positions
                    positions = self.allowed.positions[b]
                    distance = np.abs(np.subtract.outer(positions, block, dtype=np.int32))
                is_read[block] |= pairs.any(axis=0)
                self.zeros.add(head, weights[head], pairs, distance)
                self.bias.add(head, weights[head], pairs, distance)
        return np.flatnonzero(is_read)

    def _cause(self, equals_reference: bool) -> list[str]:
        """The first rule of plain attention that the kernel breaks, and its reference does not.

        Beside an equal reference, only a leak from another row or head can be left: it is found by
        exact zeros, so it shows where it is too faint for a comparison.
        """
        for check in [Dependence.foreign_values] if equals_reference else CAUSES:
            if not (lines := check(self.dependence)):
                continue
            if not self.reference:
                return lines
            if not check(Dependence(self.reference, self.allowed, self.noise, self.bias)):
                return lines
        return []
