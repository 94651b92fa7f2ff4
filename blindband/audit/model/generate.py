"""The model as users run it: `generate` beside one pass, and a padded row beside itself alone.

Nothing here is hooked or fed, so the model makes its own masks, positions and cache.
"""

import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ...core.arrays import host
from ...core.intervals import Floats, Ints
from ..differences import Difference, first_difference
from ..edges import PAST_AN_EDGE
from ..messages import CallFailed, attempt, paragraph
from ..precision import CEILING
from ..schedules import FEW_TOKENS
from .caching import SHORT_PREFILL
from .harness import Harness, cache_in

DEFAULT, STATIC = "default", "static"  # the caches that are tried
DEFAULT_CACHE = (None, "dynamic", "hybrid")  # its names in a generation config
FEW_PADS = 2 * FEW_TOKENS + 1  # so that a prompt is past an edge with them, and short of it without
GREEDY_TO_THE_END = {  # on top of a clean generation config, which has no token that ends it
    "use_cache": True,
    "disable_compile": True,
    "output_logits": True,
    "return_dict_in_generate": True,
}


class Generation:
    def __init__(self, harness: Harness, edges: Sequence[int], atol: float | None) -> None:
        self.harness = harness
        self.model = harness.model
        self.edges = edges
        self.atol = atol
        rng = np.random.default_rng(0)
        self.tokens, self.other_tokens = rng.choice(harness.words, (2, harness.n))
        self.notes: list[str] = []

    def faults(self) -> list[str]:
        """With the default cache and the static one. A padded batch gives only a note."""
        if not self.model.can_generate():
            self.notes.append("the model has no head, so generate and padding were not checked")
            return []
        for prompt, end in self._spans():
            if lines := self._against_one_pass(prompt, end):
                return lines
        try:
            self._pad_a_row()
        except CallFailed as error:
            self.notes.append(f"{error}, so a padded batch was not checked")
        own = self.model.generation_config.cache_implementation
        if own not in (STATIC, *DEFAULT_CACHE):
            self.notes.append(f"the model's own cache_implementation, {own!r}, was not tried")
        return []

    def small_cache(self) -> Any:
        """The cache that `generate` makes for itself, or None."""
        with suppress(CallFailed):  # `faults` tells of that
            if self.model.can_generate():
                row = self.tokens[None, : SHORT_PREFILL + 1]
                return cache_in(self._generate(row, SHORT_PREFILL))
        return None

    def _spans(self) -> list[tuple[int, int]]:
        """Each prompt's length, and how many tokens there are in the end."""
        n = len(self.tokens)
        if not self.harness.is_long:
            return [(SHORT_PREFILL, n), (n - FEW_TOKENS, n)]
        crossings = [(edge - FEW_TOKENS, min(edge + PAST_AN_EDGE, n)) for edge in self.edges]
        return [*crossings, (n - FEW_TOKENS, n)]

    def _against_one_pass(self, prompt: int, end: int) -> list[str]:
        """With each cache; and in chunks too, if the model's generation config cuts a prompt."""
        size = prefill_chunk_size(self.model)
        chunk_sizes = [None, size] if size and size < prompt else [None]
        right = None
        for chunk_size, cache in product(chunk_sizes, (DEFAULT, STATIC)):
            way = f"the {cache} cache"
            way += f" and the model's own prefill_chunk_size={chunk_size}" if chunk_size else ""
            try:
                right = self._one_pass(prompt, end) if right is None else right
                out = self._generate(self.tokens[None, :end], prompt, 0, cache, chunk_size)
            except CallFailed as error:
                self.notes.append(f"{error}, so it was not checked with {way}")
                continue
            if cache == STATIC and "Static" not in type(cache_in(out)).__name__:
                self.notes.append("generate has no static cache for this model, so none was tried")
            if not (found := self._difference(_last_row(out), right, prompt)):
                continue
            rounding = found.rounding_lines(self.harness.precision, self.atol)
            lines = [
                f"generate, with {way}, gives other logits than one pass over its result",
                f"after a prompt of {prompt} tokens, {found.off}",
                *rounding,
            ]
            # In 16 bits, one rounding can send a token to another expert.
            if not rounding or found.largest_share > CEILING:
                return lines
            self.notes.append(paragraph(lines))
        return []

    def _one_pass(self, prompt: int, end: int) -> Floats:
        """The logits for the tokens that `generate` is made to give. A long prompt's would not fit
        in memory."""
        ids, count = self._tensor(self.tokens[None, : end - 1]), end - prompt
        options: dict[str, Any] = {"use_cache": False, "return_dict": True}
        if self.harness.is_long and "logits_to_keep" in self.harness.takes:
            options["logits_to_keep"] = count
        out = attempt("the model", self.model, input_ids=ids, **options)
        return host(out.logits[0, -count:]).copy()

    def _pad_a_row(self) -> None:
        """In a short run the second of two prompts is mostly padding, so that a state has no time
        to forget it. In a long one, it passes an edge only once it is decoding."""
        n, row = len(self.tokens), self.tokens.copy()
        width, pads = n // 2, 3 * (n // 2) // 4
        if self.harness.is_long:
            width, pads = min(max(self.edges) + FEW_TOKENS, n - 1), FEW_PADS
            row = row[: width + PAST_AN_EDGE]
        row[:pads] = getattr(self.model.get_input_embeddings(), "padding_idx", None) or 0
        alone = self._generate(row[None, pads:], width - pads)
        padded = self._generate(np.stack([self.other_tokens[: len(row)], row]), width, pads)
        if found := self._difference(_last_row(padded), _last_row(alone), width - pads):
            title = "under generate, a left-padded row in a batch gives other logits than alone"
            place = f"after {pads} pads and a prompt of {width - pads} tokens, {found.off}"
            rounding = found.rounding_lines(self.harness.precision, self.atol)
            self.notes.append(paragraph([title, place, *rounding]))

    def _tensor(self, values: Ints) -> Any:
        return sys.modules["torch"].tensor(values, device=self.harness.device)

    def _generate(
        self,
        rows: Ints,
        prompt: int,
        pads: int = 0,
        cache: str = DEFAULT,
        chunk_size: int | None = None,
    ) -> Any:
        """What `generate` returns when it is made to continue each row's prompt with its rest.

        Left to itself a model may stop, or repeat one token and so hide a fault of its cache. So
        nothing ends it early, and each step has one token to choose from.
        """
        ids, mask = self._tensor(rows), self._tensor(np.ones_like(rows[:, :prompt]))
        mask[-1, :pads] = 0

        def force(so_far: Any, scores: Any) -> Any:
            return scores.new_full(scores.shape, -np.inf).scatter(1, ids[:, [so_far.shape[1]]], 0)

        attributes, count = dict(vars(self.model)), rows.shape[1] - prompt
        try:
            # generate fills in whatever it is not told from here, such as beams or a penalty.
            self.model.generation_config = type(self.model.generation_config)()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # transformers' own, about our call
                out = attempt(
                    "generate",
                    self.model.generate,
                    input_ids=ids[:, :prompt],
                    attention_mask=mask,
                    max_new_tokens=count,
                    logits_processor=[force],
                    cache_implementation=None if cache == DEFAULT else cache,
                    prefill_chunk_size=chunk_size,
                    **GREEDY_TO_THE_END,
                )
        finally:  # generate also keeps a static cache, or its length, on the model
            vars(self.model).clear()
            vars(self.model).update(attributes)
        if len(out.logits) < count:
            raise CallFailed(f"generate stopped after {len(out.logits)} of {count} steps")
        return out

    def _difference(self, steps: Floats, right: Floats, prompt: int) -> Difference | None:
        found = first_difference(steps, right, self.harness.precision.recut, self.atol)
        return found and replace(found, position=prompt - 1 + found.position)


def _last_row(out: Any) -> Floats:
    """Its logits at each step, as (steps, vocabulary)."""
    return np.array([host(step[-1]) for step in out.logits])


def prefill_chunk_size(model: Any) -> int | None:
    """The size of the calls into which the model's `generate` cuts a prompt, if it does."""
    return getattr(getattr(model, "generation_config", None), "prefill_chunk_size", None)
