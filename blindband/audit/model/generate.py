"""The model as users run it: `generate` beside one pass, and a padded row beside itself alone.

Nothing here is hooked or fed, so the model makes its own masks, positions and cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np

from ...core.intervals import Floats, Ints
from ...core.layers import Attention, Conv, Layer
from ..differences import Difference, difference
from ..messages import CallFailed, paragraph
from ..precision import CEILING
from ..rounding import near_the_limit
from ..schedules import PAST_AN_EDGE
from .forcing import generate, generated, one_pass, prefill_chunk_size
from .harness import Harness
from .positions import LEAST_EDGE
from .redraws import STILL_OFF, Redraws
from .runs import Run, Span

DEFAULT, STATIC = "default", "static"  # the caches that are tried
# Their names in a generation config. transformers 5 takes "hybrid" to mean none.
CACHE_NAMES: dict[str | None, str] = {
    **dict.fromkeys([None, "dynamic", "hybrid"], DEFAULT),
    **dict.fromkeys(["static", "sliding_window", "hybrid_chunked"], STATIC),
}
# A static cache neither grows nor has pages, so one that is not the model's own stops here.
STEPS_OF_ANOTHER_CACHE = LEAST_EDGE + PAST_AN_EDGE

Comparer = Callable[[int, float], Difference | None]  # on that draw of tokens, within that share


@dataclass(frozen=True)
class WayToGenerate:
    """A prompt and a length, a cache, and any settings of the model's own."""

    span: Span
    cache: str
    own: dict[str, int]  # the settings that are taken from the model's generation config

    def __str__(self) -> str:
        own = "".join(f" and the model's own {key}={value}" for key, value in self.own.items())
        return f"the {self.cache} cache{own}"

    @property
    def settings(self) -> dict[str, Any]:
        return {"cache_implementation": None if self.cache == DEFAULT else self.cache, **self.own}


class Generation:
    def __init__(
        self,
        harness: Harness,
        run: Run,
        masks: Sequence[Layer],
        redraws: Redraws,
        atol: float | None,
    ) -> None:
        self.harness = harness
        self.model = harness.model
        self.run = run
        self.masks = masks
        self.redraws = redraws
        self.atol = atol
        self.notes: list[str] = []
        self._right = lru_cache(maxsize=1)(self._one_pass)  # a span's ways follow one another

    def faults(self) -> list[str]:
        if not self.model.can_generate():
            self.notes.append("the model has no head, so generate and padding were not checked")
            return []
        for way in self._ways():
            if lines := self._way_faults(way):
                return lines
        own = self.model.generation_config.cache_implementation
        if own not in CACHE_NAMES:
            self.notes.append(f"the model's own cache_implementation, {own!r}, was not tried")
        return self._padding_faults()

    def _ways(self) -> Iterator[WayToGenerate]:
        """Each span with each cache; and in chunks too, if the model's config cuts its prompt."""
        size = prefill_chunk_size(self.model)
        room = getattr(self.model.generation_config, "max_cache_len", None)
        for span, is_cut, cache in product(self.run.spans, (False, True), (DEFAULT, STATIC)):
            if not self._is_usual(cache):
                span = replace(span, end=min(span.end, span.prompt + STEPS_OF_ANOTHER_CACHE))
            own = {"max_cache_len": room} if room and cache == STATIC else {}
            if not is_cut:
                yield WayToGenerate(span, cache, own)
            elif size and size < span.prompt:
                yield WayToGenerate(span, cache, own | {"prefill_chunk_size": size})

    def _is_usual(self, cache: str) -> bool:
        """Whether the model's users get it without asking."""
        return cache in (
            DEFAULT,
            CACHE_NAMES.get(self.model.generation_config.cache_implementation),
        )

    def _way_faults(self, way: WayToGenerate) -> list[str]:
        try:
            found = self._fault_in(partial(self._against_one_pass, way))
        except CallFailed as error:
            return self._error_lines(way, error)
        if not found:
            return []
        title = f"generate, with {way}, gives other logits than one pass over its result"
        return self._judged(
            found, [title, f"after a prompt of {way.span.prompt} tokens, {found.off}"]
        )

    def _against_one_pass(self, way: WayToGenerate, draw: int, share: float) -> Difference | None:
        logits, cache = generated(self.harness, self._rows(draw)[:1], way.span, **way.settings)
        if way.cache == STATIC and "Static" not in type(cache).__name__:
            self.notes.append("generate has no static cache for this model, so none was tried")
        return self._difference(logits, self._right(way.span, draw), way.span.prompt, share)

    def _error_lines(self, way: WayToGenerate, error: CallFailed) -> list[str]:
        """An error is a fault if users meet it: with their usual cache, and no token forced."""
        if self._is_usual(way.cache):
            try:
                generate(self.harness, self._rows(0)[:1], way.span, **way.settings)
            except CallFailed as unforced:
                place = f"from a prompt of {way.span.prompt} tokens to {way.span.end}, {unforced}"
                return [f"generate, with {way}, does not run", place]
        self.notes.append(f"{error}, so it was not checked with {way}")
        return []

    def _padding_faults(self) -> list[str]:
        span = self.run.padded
        try:
            found = self._fault_in(self._padded_against_alone)
        except CallFailed as error:
            self.notes.append(f"{error}, so a padded batch was not checked")
            return []
        if not found:
            return []
        title = "under generate, a left-padded row in a batch gives other logits than alone"
        place = f"after {span.pads} pads and a prompt of {span.prompt - span.pads} tokens"
        return self._judged(found, [title, f"{place}, {found.off}"], self._takes_padding())

    def _padded_against_alone(self, draw: int, share: float) -> Difference | None:
        span, (row, other) = self.run.padded, self._rows(draw)
        row[: span.pads] = getattr(self.model.get_input_embeddings(), "padding_idx", None) or 0
        unpadded = Span(span.prompt - span.pads, span.end - span.pads)
        alone, _ = generated(self.harness, row[None, span.pads :], unpadded)
        padded, _ = generated(self.harness, np.stack([other, row]), span)
        return self._difference(padded, alone, unpadded.prompt, share)

    def _takes_padding(self) -> bool:
        """Attention can be told to pass over pads. A state or a convolution may have no way to."""
        only_attends = all(isinstance(x, Attention) or x == Conv(1) for x in self.masks)
        return only_attends and {"attention_mask", "position_ids"} <= self.harness.takes

    def _fault_in(self, compare: Comparer) -> Difference | None:
        """The difference that it finds, less what goes when the tokens are drawn again."""
        precision = self.harness.precision

        def differences(share: float, draw: int, *_: object) -> list[Difference]:
            return [found] if (found := compare(draw, share)) else []

        found = differences(precision.recut, 0)
        if found and not precision.is_16_bit and near_the_limit(found, precision, self.atol):
            redraw = partial(differences, STILL_OFF * precision.recut)
            found = self.redraws.faults_among(found, redraw, by_position=True)
        else:
            redraw = partial(differences, precision.recut)
            found = self.redraws.beyond_rounding(found, redraw, precision, self.run)
        return found[0] if found else None

    def _judged(self, found: Difference, lines: list[str], is_promised: bool = True) -> list[str]:
        """The lines, if they tell of a fault. Else they become a note."""
        precision = self.harness.precision
        rounding = near_the_limit([found], precision, self.atol)
        # Here 16-bit rounding builds up through all the layers.
        may_be_rounding = rounding and precision.is_16_bit and found.shares.max() <= CEILING
        if is_promised and not may_be_rounding:
            return lines + rounding
        self.notes.append(paragraph(lines + rounding))
        return []

    def _rows(self, draw: int) -> Ints:
        """Two sequences of tokens that the head can give."""
        words = self.harness.words[self.harness.words < self.harness.vocabulary]
        return np.random.default_rng(draw).choice(words, (2, self.run.n))

    def _one_pass(self, span: Span, draw: int) -> Floats:
        return one_pass(self.harness, self._rows(draw)[0], span)

    def _difference(
        self, steps: Floats, right: Floats, prompt: int, share: float
    ) -> Difference | None:
        found = difference(steps, right, share, self.atol)
        return found and replace(found, positions=prompt - 1 + found.positions)
