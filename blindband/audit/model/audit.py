"""Hold a transformers model against its stack: each layer alone, its cache, then `generate`."""

import copy
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ...core.arrays import is_from, no_grad
from ...core.layers import Layer
from ...core.stacks import check_context
from ...read.config import read_config
from ...read.text import StackLike, layers_of
from ...read.unknown_family import DECODER_CLASS
from ..messages import CallFailed, failure, held_back
from ..precision import FLOAT32, check_atol
from ..schedules import (
    Difference,
    Schedule,
    conversations,
    first_turn,
    in_pieces,
    prefill_then,
    simplest,
)
from .generate import LAST_TOKENS, SHORT_PREFILL, Generation
from .harness import Harness, NoCache
from .layerwise import Block, LayerAudit
from .positions import length_to_try, refuse_a_short_run, rope_lines

CHUNK_TOKENS = 5  # shares no factor with the usual block sizes
CHUNKS_MAY_ERR = 32  # times as much as single tokens did
ONLY_SINGLE_TOKENS = "Single tokens are right; to check only those, pass chunked=False"


def assert_model(
    model: Any,
    n: int | None = None,
    stack: StackLike | None = None,
    *,
    chunked: bool = True,
    atol: float | None = None,
) -> None:
    """Raise an AssertionError that names the layer, unless each reads what the stack says, its
    cache changes nothing, and `generate` gives the logits of one pass. The stack is the config's,
    unless one is given.

    With chunked=False, only single tokens are fed on top of a cache.
    """
    __tracebackhide__ = True
    _check_model(model)
    check_atol(0 if atol is None else atol)
    reading = read_config(_live_config(model)) if stack is None else None
    layers: Sequence[Layer] = reading.stack if reading else layers_of(stack or [])
    n = length_to_try(model, layers, n)
    check_context(layers, n)

    with _evaluating(model):
        with ExitStack() as hooks:
            harness = Harness(model, n, hooks)
            depth = len(harness.layers)
            if len(layers) % depth or (len(layers) > depth and not reading):
                raise ValueError(f"the model has {depth} layers, the stack {len(layers)}")
            masks = _blocks(reading.masks, depth) if reading else None
            audit = LayerAudit(harness, _blocks(layers, depth), masks, atol)
            lines = audit.reach_faults()
            refusals: list[ValueError] = []
            with held_back(refusals):
                lines = lines or _cache_faults(audit, layers, chunked)
        generation = Generation(harness, atol)
        lines = lines or generation.faults()
    if lines:
        raise failure(lines)
    if refusals:
        raise refusals[0]
    refuse_a_short_run(model.config, layers, n)

    notes = [f"{x}, in layers {sorted(where)}" if where else x for x, where in audit.notes.items()]
    if (precision := harness.precision).eps > FLOAT32.eps and atol is None:
        notes.append(
            f"the model computes in {precision.name}, so a cache that is under"
            f" {100 * precision.recut:g}% off could pass: try it in float32 too"
        )
    for note in notes + generation.notes:
        warnings.warn(note, stacklevel=2)


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Turn dropout off, and back. `eval` and `train` do more than that, so they are not called."""
    with ExitStack() as undo:
        undo.enter_context(no_grad(next(model.parameters())))
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            # RWKV's first pass without dropout divides some of its weights by powers of 2.
            will_rescale = getattr(module, "layers_are_rescaled", None) is False
            if will_rescale and not getattr(model, "is_quantized", False):
                undo.callback(_scale_back, module)
        yield


def _scale_back(rwkv: Any) -> None:
    rwkv.training = True
    rwkv._rescale_layers()


def _check_model(model: Any) -> None:
    if is_from("transformers", model):
        if model.config.is_encoder_decoder:
            raise ValueError(
                f"{type(model).__name__} has an encoder, whose attention is two-sided. assert_model"
                " takes only causal models: load the decoder with AutoModelForCausalLM"
            )
        return
    for name, module in getattr(model, "named_modules", list)():
        if is_from("transformers", module):
            raise ValueError(
                f"{type(model).__name__} is a wrapper, and only the transformers model inside can"
                f" be checked layer by layer: pass model.get_submodule({name!r})"
            )
    raise ValueError("assert_model takes a transformers model; assert_stream takes any function")


def _live_config(model: Any) -> Any:
    """A config names the classes that it was saved from, which need not be this model's."""
    config = copy.deepcopy(model.config)
    for part in (config.get_text_config(), config):
        part.architectures = part.auto_map = None
    classes = [kind.__name__ for kind in type(model).__mro__]
    heads = [name for name in classes if re.search(DECODER_CLASS, name)]
    config.architectures = heads[-1:]  # the class that any subclass of the user's began from
    return config


def _blocks(stack: Sequence[Layer], depth: int) -> list[Block]:
    each = len(stack) // depth
    return [tuple(stack[start : start + each]) for start in range(0, len(stack), each)]


def _cache_faults(audit: LayerAudit, stack: Sequence[Layer], chunked: bool) -> list[str]:
    """Cut where the cache is nearly empty, about to fill up, and past full."""
    n, precision = audit.n, audit.harness.precision
    filling = max((x.extent for x in stack if x.extent and x.extent < n), default=n // 3)
    cuts = sorted({SHORT_PREFILL, max(filling - 1, SHORT_PREFILL), n - LAST_TOKENS})
    talks = list(conversations(n, cuts, longest=n))
    decoding = prefill_then(n, cuts, 1, longest=n)
    if not chunked:
        decoding += map(first_turn, talks)
    try:
        found = audit.differences(decoding, precision.recut)
    except NoCache:
        audit.notes["the model returns no cache, so decoding was not checked"] = set()
        return []
    if not found and chunked:
        found = _with_chunks(audit, [*prefill_then(n, cuts, n, longest=n), *talks])

    if in_decoding := [x for x in found if x.schedule == first_turn(x.schedule)]:
        return _cache_lines(audit, simplest(in_decoding), "cached decoding")
    if found:
        what = "a call of several tokens on top of a cache"
        return [*_cache_lines(audit, simplest(found), what), ONLY_SINGLE_TOKENS]
    return []


def _with_chunks(audit: LayerAudit, schedules: list[Schedule]) -> list[Difference]:
    """A lost state may be a small part of the output, so allow little more than decoding needed."""
    precision = audit.harness.precision
    share = min(precision.recut, CHUNKS_MAY_ERR * max(audit.decoding_error(), precision.eps))
    try:
        return audit.differences([*schedules, in_pieces(audit.n, CHUNK_TOKENS)], share)
    except CallFailed as error:
        raise ValueError(f"{error}. {ONLY_SINGLE_TOKENS}") from error.__cause__


def _cache_lines(audit: LayerAudit, found: Difference, what: str) -> list[str]:
    title = f"{audit.name(found.part)}: {what} differs from one prefill, whose reach is right"
    cause = audit.cause(found) or found.rounding_lines(audit.harness.precision, audit.atol)
    return [title, str(found), *cause, *rope_lines(audit.harness.model.config, audit.n)]
