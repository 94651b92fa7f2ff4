"""The model as users run it: `generate` beside one pass, and a padded row beside itself alone.

Nothing here is hooked or fed, so the model makes its own masks, positions and cache.
"""

import sys
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ...core.arrays import host
from ...core.intervals import Floats, Ints
from ..messages import CallFailed, attempt, paragraph
from ..schedules import Call, Difference, first_difference
from .harness import Harness

SHORT_PREFILL, LAST_TOKENS = 2, 3
CACHES_TRIED = ("default", "static")
DEFAULT_CACHE = (None, "dynamic", "hybrid")  # its names in a generation config
GREEDY_TO_THE_END = {  # on top of a clean generation config, which has no token that ends it
    "use_cache": True,
    "disable_compile": True,
    "output_logits": True,
    "return_dict_in_generate": True,
}


class Generation:
    def __init__(self, harness: Harness, atol: float | None) -> None:
        self.harness = harness
        self.model = harness.model
        self.atol = atol
        rng = np.random.default_rng(0)
        self.tokens, self.other_tokens = rng.choice(harness.words, (2, harness.n))
        self.notes: list[str] = []

    def faults(self) -> list[str]:
        """With the default cache and the static one. A padded batch gives only a note."""
        if not self.model.can_generate():
            self.notes.append("the model has no head, so generate and padding were not checked")
            return []
        for cache in CACHES_TRIED:
            try:
                if lines := self._against_one_pass(cache):
                    return lines
            except CallFailed as error:
                self.notes.append(f"{error}, so it was not checked with the {cache} cache")
        try:
            self._pad_a_row()
        except CallFailed as error:
            self.notes.append(f"{error}, so a padded batch was not checked")
        own = self.model.generation_config.cache_implementation
        if own not in (*CACHES_TRIED, *DEFAULT_CACHE):
            self.notes.append(f"the model's own cache_implementation, {own!r}, was not tried")
        return []

    @cached_property
    def one_pass(self) -> Floats:
        """The logits for the tokens that `generate` is made to give."""
        ids = self._tensor(self.tokens[None, :-1])
        out = attempt("the model", self.model, input_ids=ids, use_cache=False, return_dict=True)
        return host(out.logits[0])

    def _against_one_pass(self, cache: str) -> list[str]:
        for prompt in (SHORT_PREFILL, len(self.tokens) - LAST_TOKENS):
            right = self.one_pass[prompt - 1 :]
            steps = self._steps(self.tokens[None], prompt, cache=cache)
            if found := self._difference(steps, right, prompt):
                return [
                    f"generate, with the {cache} cache, gives other logits than one pass over its"
                    " result",
                    f"after a prompt of {prompt} tokens, {found.off}",
                    *found.rounding_lines(self.harness.precision, self.atol),
                ]
        return []

    def _pad_a_row(self) -> None:
        """The second of two prompts is mostly padding, so that a state has no time to forget it."""
        width = len(self.tokens) // 2
        pads, row = 3 * width // 4, self.tokens.copy()
        row[:pads] = getattr(self.model.get_input_embeddings(), "padding_idx", None) or 0
        alone = self._steps(row[None, pads:], width - pads)
        padded = self._steps(np.stack([self.other_tokens, row]), width, pads)
        if found := self._difference(padded, alone, width - pads):
            title = "under generate, a left-padded row in a batch gives other logits than alone"
            place = f"after {pads} pads and a prompt of {width - pads} tokens, {found.off}"
            rounding = found.rounding_lines(self.harness.precision, self.atol)
            self.notes.append(paragraph([title, place, *rounding]))

    def _tensor(self, values: Ints) -> Any:
        return sys.modules["torch"].tensor(values, device=self.harness.device)

    def _steps(self, rows: Ints, prompt: int, pads: int = 0, cache: str = "default") -> Floats:
        """The last row's logits at each step after the prompt, as (steps, vocabulary).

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
                    cache_implementation=None if cache == "default" else cache,
                    **GREEDY_TO_THE_END,
                )
        finally:  # generate also keeps a static cache, or its length, on the model
            vars(self.model).clear()
            vars(self.model).update(attributes)
        if len(out.logits) < count:
            raise CallFailed(f"generate stopped after {len(out.logits)} of {count} steps")
        return np.array([host(step[-1]) for step in out.logits])

    def _difference(self, steps: Floats, right: Floats, prompt: int) -> Difference | None:
        barred = np.isneginf(steps) & np.isneginf(right)  # tokens that the model never gives
        steps, right = np.where(barred, 0.0, steps), np.where(barred, 0.0, right)
        share = self.harness.precision.recut
        found = first_difference((Call(len(steps)),), [steps], right, share, self.atol)
        return found and replace(found, position=prompt - 1 + found.position)
