"""The model as users run it: `generate` beside one pass, and a batch beside each row alone.

Nothing here is hooked or fed, so the model makes its own masks, positions and cache.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count, product
from typing import Any

import numpy as np

from ...core.intervals import Floats, Ints
from ...core.layers import Attention, Conv, Layer
from ..differences import Difference, difference
from ..messages import CallFailed, failure, paragraph
from ..schedules import PAST_AN_EDGE
from .forcing import generate, generated, is_static, one_pass, own_setting
from .harness import Harness
from .judge import Judge
from .positions import LEAST_EDGE
from .runs import Run, Span

DEFAULT, STATIC = "default", "static"  # the caches that are tried
# Their names in a generation config. transformers 5 takes "hybrid" to mean none.
CACHE_NAMES: dict[str | None, str] = {
    **dict.fromkeys([None, "dynamic", "hybrid"], DEFAULT),
    **dict.fromkeys(["static", "sliding_window", "hybrid_chunked"], STATIC),
}
# A static cache neither grows nor has pages, so one that is not the model's own stops here.
STEPS_OF_ANOTHER_CACHE = LEAST_EDGE + PAST_AN_EDGE
PADDED, WHOLE = 0, 1  # the rows of a batch

Comparer = Callable[[int], tuple[Floats, Floats]]  # on that draw: the logits, and the right ones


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
    def __init__(self, harness: Harness, run: Run, masks: Sequence[Layer], judge: Judge) -> None:
        self.harness = harness
        self.model = harness.model
        self.run = run
        self.masks = masks
        self.judge = judge
        self.notes: list[str] = []
        self._right = lru_cache(maxsize=1)(self._one_pass)  # a span's ways follow one another

    def check(self) -> None:
        """Raises at the first fault."""
        if not self.model.can_generate():
            self.notes.append("the model has no head, so generate and padding were not checked")
            return
        for span in self.run.spans:
            for way in self._ways(span, caches=(DEFAULT, STATIC)):
                try:
                    self._check_against_one_pass(way)
                except CallFailed as error:
                    self._check_that_it_runs(way)
                    self.notes.append(f"{error}, so it was not checked with {way}")
        own = self.model.generation_config.cache_implementation
        if own not in CACHE_NAMES:
            self.notes.append(f"the model's own cache_implementation, {own!r}, was not tried")
        for way in self._ways(self.run.padded, caches=(DEFAULT,)):
            try:
                self._check_a_batch(way)
            except CallFailed as error:
                self.notes.append(f"{error}, so a padded batch was not checked with {way}")

    def _ways(self, span: Span, caches: Sequence[str]) -> Iterator[WayToGenerate]:
        """With each cache; and in chunks too, if the model's config cuts this prompt."""
        size = own_setting(self.model, "prefill_chunk_size")
        room = own_setting(self.model, "max_cache_len")
        for is_cut, cache in product((False, True), caches):
            end = span.end if self._is_usual(cache) else span.prompt + STEPS_OF_ANOTHER_CACHE
            tried = replace(span, end=min(span.end, end))
            own = {"max_cache_len": room} if room and cache == STATIC else {}
            if not is_cut:
                yield WayToGenerate(tried, cache, own)
            elif size and size < span.prompt:
                yield WayToGenerate(tried, cache, own | {"prefill_chunk_size": size})

    def _is_usual(self, cache: str) -> bool:
        """Whether the model's users get it without asking."""
        return cache in (
            DEFAULT,
            CACHE_NAMES.get(self.model.generation_config.cache_implementation),
        )

    def _check_against_one_pass(self, way: WayToGenerate) -> None:
        def compare(draw: int) -> tuple[Floats, Floats]:
            logits, cache = generated(self.harness, self._rows(draw)[:1], way.span, **way.settings)
            if way.cache == STATIC and not is_static(cache):
                self.notes.append("generate has no static cache for this model, so none was tried")
            return logits[0], self._right(way.span, draw)

        place = f"generate, with {way}"
        if fault := self._fault(compare, place, way.span.prompt):
            raise failure([f"{place}, gives other logits than one pass over its result", fault])

    def _check_that_it_runs(self, way: WayToGenerate) -> None:
        """An error is a fault if users meet it: with their usual cache, and no token forced."""
        if not self._is_usual(way.cache):
            return
        try:
            generate(self.harness, self._rows(0)[:1], way.span, **way.settings)
        except CallFailed as error:
            place = f"from a prompt of {way.span.prompt} tokens to {way.span.end}, {error}"
            raise failure([f"generate, with {way}, does not run", place]) from error.__cause__

    def _check_a_batch(self, way: WayToGenerate) -> None:
        """Each row gives the logits that it gives alone, with no pads."""
        span, pads = way.span, {PADDED: way.span.pads, WHOLE: 0}
        in_a_batch = lru_cache(partial(self._in_a_batch, way))  # the cases share these runs
        alone = lru_cache(partial(self._alone, span))

        def compare(row: int, size: int, draw: int) -> tuple[Floats, Floats]:
            return in_a_batch(size, draw)[row], alone(row, pads[row], draw)

        cases = {
            "the row beside a left-padded one": (WHOLE, 2),
            "a left-padded row in a batch": (PADDED, 2),
        }
        if self.run.pads_a_lone_row:
            cases["a left-padded row in a batch of one"] = (PADDED, 1)
        for name, (row, size) in cases.items():
            place = f"under generate, {name}"
            if fault := self._fault(partial(compare, row, size), place, span.prompt - pads[row]):
                setting = f"with {way}, and {span.pads} pads"
                lines = [f"{place} gives other logits than alone with no pads", setting, fault]
                if row == WHOLE or self._takes_padding():
                    raise failure(lines)
                self.notes.append(paragraph(lines))
                return  # one warning of padding is enough

    def _in_a_batch(self, way: WayToGenerate, size: int, draw: int) -> Floats:
        """The logits of each row of a batch of that size, whose first row is padded."""
        pad = getattr(self.model.get_input_embeddings(), "padding_idx", None) or 0
        rows = self._rows(draw)[:size]
        rows[PADDED, : way.span.pads] = pad
        logits, _ = generated(self.harness, rows, way.span, **way.settings)
        return logits

    def _alone(self, span: Span, row: int, pads: int, draw: int) -> Floats:
        """The logits of that row by itself, with its pads cut off."""
        unpadded = Span(span.prompt - pads, span.end - pads)
        logits, _ = generated(self.harness, self._rows(draw)[[row], pads:], unpadded)
        return logits[0]

    def _takes_padding(self) -> bool:
        """Attention can be told to pass over pads. A state or a convolution may have no way to."""
        only_attends = all(isinstance(x, Attention) or x == Conv(1) for x in self.masks)
        return only_attends and {"attention_mask", "position_ids"} <= self.harness.takes

    def _fault(self, compare: Comparer, place: str, prompt: int) -> str:
        """Where the logits are first wrong, if they are."""
        limit, draws = self.harness.precision.recut, count()

        def run(new_tokens: bool, share: float, suspects: list[Difference]) -> list[Difference]:
            """Tokens cannot be nudged, so each run has new ones."""
            found = difference(*compare(next(draws)), share, self.judge.atol)
            return [replace(found, positions=prompt - 1 + found.positions)] if found else []

        faults = self.judge.faults(run(True, limit, []), limit, run, place, in_generate=True)
        return f"after a prompt of {prompt} tokens, {faults[0].off}" if faults else ""

    def _rows(self, draw: int) -> Ints:
        """Two sequences of tokens that the head can give."""
        words = self.harness.words[self.harness.words < self.harness.vocabulary]
        return np.random.default_rng(draw).choice(words, (2, self.run.n))

    def _one_pass(self, span: Span, draw: int) -> Floats:
        return one_pass(self.harness, self._rows(draw)[0], span)
