"""Calling `generate` so that it continues a prompt with tokens of our choice.

Left to itself a model may stop, or repeat one token and so hide a fault of its cache.
"""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ...core.arrays import host, like
from ...core.intervals import Floats, Ints
from ..differences import row_by_row
from ..messages import CallFailed, attempt
from ..schedules import SHORT_PREFILL
from .harness import Harness, cache_in
from .runs import Span

GREEDY_TO_THE_END = {  # on top of a clean generation config, which has no token that ends it
    "use_cache": True,
    "disable_compile": True,
    "return_dict_in_generate": True,
}
# Thousands of steps over a large vocabulary do not fit in memory.
KEPT_LOGITS = 2**24  # of all the steps together: every step, for an even sample of the vocabulary
LOGITS_A_PASS = 2**26


def generated(harness: Harness, rows: Ints, span: Span, **settings: Any) -> tuple[Floats, Any]:
    """The logits, as (rows, steps, vocabulary), and the cache that is left."""
    ids, steps, stride = harness.tensor(rows), span.end - span.prompt, _stride(harness, span)

    def force(so_far: Any, scores: Any) -> Any:
        forced = scores.new_full(scores.shape, -np.inf).scatter(1, ids[:, [so_far.shape[1]]], 0)
        scores.set_(scores[:, ::stride].contiguous())  # this is the tensor that generate keeps
        return forced

    out = generate(harness, rows, span, logits_processor=[force], output_logits=True, **settings)
    if len(out.logits) < steps:
        raise CallFailed(f"generate stopped after {len(out.logits)} of {steps} steps")
    logits = np.stack([host(step) for step in out.logits], axis=1)
    if logits.shape[2] == harness.vocabulary:  # it kept copies
        logits = logits[..., ::stride]
    return logits, cache_in(out)


def one_pass(harness: Harness, row: Ints, span: Span) -> Floats:
    """What `generated` should give, with no cache. More logits than fit take several passes."""
    most, parts = max(LOGITS_A_PASS // harness.vocabulary, 1), []
    for start in range(span.prompt, span.end, most):
        count = min(most, span.end - start)
        options: dict[str, Any] = {"use_cache": False, "return_dict": True}
        if "logits_to_keep" in harness.takes:
            options["logits_to_keep"] = count
        ids = harness.tensor(row[None, : start + count - 1])
        logits = attempt("the model", harness.model, input_ids=ids, **options).logits
        parts.append(host(logits[0, -count:, :: _stride(harness, span)]).copy())
    return np.concatenate(parts)


def sway_of_logits(harness: Harness) -> float:
    """The largest share by which one pass's logits move when each number of the embeddings is
    changed at random by half a rounding. It is 0 if that cannot be measured."""
    rng, whole = np.random.default_rng(0), Span(SHORT_PREFILL, harness.n)
    row = rng.choice(harness.words, harness.n)

    def jiggle(module: Any, args: Any, embeddings: Any) -> Any:
        change = harness.precision.eps / 2 * rng.standard_normal(embeddings.shape, np.float32)
        return like(embeddings, host(embeddings) * (1 + change))

    try:
        right = one_pass(harness, row, whole)
        with harness.model.get_input_embeddings().register_forward_hook(jiggle):
            moved = one_pass(harness, row, whole)
    except CallFailed:
        return 0.0
    shares = row_by_row(moved, right).shares
    return float(shares[np.isfinite(shares)].max(initial=0.0))


def generate(harness: Harness, rows: Ints, span: Span, **settings: Any) -> Any:
    """What it returns for these rows' prompts. Only the first one is padded."""
    prompts = rows[:, : span.prompt]
    mask = np.ones_like(prompts)
    mask[0, : span.pads] = 0
    with _clean_config(harness.model), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # transformers' own, about our call
        return attempt(
            "generate",
            harness.model.generate,
            input_ids=harness.tensor(prompts),
            attention_mask=harness.tensor(mask),
            max_new_tokens=span.end - span.prompt,
            **{"cache_implementation": None, **GREEDY_TO_THE_END, **settings},
        )


def small_caches(harness: Harness) -> Iterator[Any]:
    """Those that a call of the model and `generate` make for themselves, on a few tokens."""
    row = np.resize(harness.words, (1, SHORT_PREFILL))
    with suppress(CallFailed):  # the checks have told of any error
        options = {"input_ids": harness.tensor(row), "use_cache": True, "return_dict": True}
        yield cache_in(attempt("the model", harness.model, **options))
    with suppress(CallFailed):
        if harness.model.can_generate():
            yield cache_in(generate(harness, row, Span(SHORT_PREFILL, SHORT_PREFILL + 1)))


def is_static(cache: Any) -> bool:
    return "Static" in type(cache).__name__


def own_setting(model: Any, name: str) -> int | None:
    """From the model's generation config, if this version of transformers has that setting."""
    config = getattr(model, "generation_config", None)
    return getattr(config, name, None) if hasattr(type(config)(), name) else None


def _stride(harness: Harness, span: Span) -> int:
    return math.ceil((span.end - span.prompt) * harness.vocabulary / KEPT_LOGITS)


@contextmanager
def _clean_config(model: Any) -> Iterator[None]:
    """generate fills in whatever it is not told from the model's, such as beams or a penalty. It
    also keeps its last static cache on the model, or that one's length, and uses it again."""
    attributes = dict(vars(model))
    try:
        model.generation_config = type(model.generation_config)()
        vars(model).pop("_previous_max_cache_length", None)
        if is_static(attributes.get("_cache")):
            del model._cache
        yield
    finally:
        vars(model).clear()
        vars(model).update(attributes)
