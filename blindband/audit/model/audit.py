"""Hold a transformers model against its stack: each layer alone, its cache, then `generate`.

All three are tried twice: at every position of a short sequence, and then, if the model has edges
past that, at those edges of a long one.
"""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ...core.arrays import is_from, no_grad
from ...core.layers import Chunk, Layer, Window
from ...core.stacks import check_context
from ...progress import Progress
from ...read.config import read_config
from ...read.text import StackLike, layers_of
from ...read.unknown_family import DECODER_CLASS
from ..edges import PAST_AN_EDGE, edges_of
from ..length import refuse_if_nothing_is_evicted
from ..messages import failure, held_back
from ..precision import FLOAT32, check_atol
from ..schedules import FEW_TOKENS
from .caching import CacheAudit
from .generate import Generation, prefill_chunk_size
from .harness import Harness, NoCache
from .layerwise import FEW_SHRINKS, SHRINKS, LayerReach, Notes
from .positions import Positions
from .trials import Block, Trials

__tracebackhide__ = True  # pytest shows the caller's line, not ours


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
    _check_model(model)
    check_atol(0 if atol is None else atol)
    reading = read_config(_live_config(model)) if stack is None else None
    layers: Sequence[Layer] = reading.stack if reading else layers_of(stack or [])
    masks: Sequence[Layer] | None = reading.masks if reading else None
    positions = Positions(model, n)
    audit = ModelAudit(model, layers, masks, chunked, atol)
    chunk_size = prefill_chunk_size(model)

    short = positions.short(audit.masks)
    shrinks = FEW_SHRINKS if short < positions.long(audit.masks) else SHRINKS
    check_context(layers, short)
    with _evaluating(model), audit.progress.shown():
        passed = [x for x in edges_of(audit.masks) if x < short]
        harness = audit.check(short, passed, shrinks, is_long=False)

        # Only now is it known where the model's caches evict, and so how long a run must be.
        bounds = [*audit.masks, *audit.evictions]
        cut = [Chunk(chunk_size)] if chunk_size else []  # a prompt's first chunk ends at an edge
        n = positions.long(bounds + cut)
        if n > short:
            check_context(layers, n)
            unpassed = [x for x in edges_of(bounds + cut) if short - PAST_AN_EDGE < x < n]
            audit.check(n, unpassed or [n - PAST_AN_EDGE], FEW_SHRINKS, is_long=True)
    if audit.refusals:
        raise audit.refusals[0]
    positions.refuse_too_wide(bounds)
    refuse_if_nothing_is_evicted(positions.reachable(bounds), n, "n")

    notes = [f"{x}, in layers {sorted(where)}" if where else x for x, where in audit.notes.items()]
    if positions.reachable(cut) and n - FEW_TOKENS <= (chunk_size or 0):
        notes.append(f"no prompt was longer than the model's prefill_chunk_size, {chunk_size}")
    if (precision := harness.precision).eps > FLOAT32.eps and atol is None:
        notes.append(
            f"the model computes in {precision.name}, so a cache that is under"
            f" {100 * precision.recut:g}% off could pass: try it in float32 too"
        )
    for note in notes:
        warnings.warn(note, stacklevel=2)


class ModelAudit:
    def __init__(
        self,
        model: Any,
        stack: Sequence[Layer],
        masks: Sequence[Layer] | None,
        chunked: bool,
        atol: float | None,
    ) -> None:
        self.model = model
        self.stack = stack
        self.masks = masks or stack  # the config's word on layers that reuse keys
        self.is_from_config = masks is not None
        self.chunked = chunked
        self.atol = atol
        self.progress = Progress()
        self.evictions: set[Window] = set()  # what the model's caches say that they keep
        self.notes: Notes = defaultdict(set)
        self.refusals: list[ValueError] = []

    def check(self, n: int, edges: list[int], shrinks: Sequence[int], is_long: bool) -> Harness:
        """Raises at the first fault."""
        with ExitStack() as hooks:
            self.progress.step = f"assert_model: each layer's reach, on {n:,} tokens"
            harness = Harness(self.model, n, hooks, is_long)
            trials = self._trials(harness)
            reach = LayerReach(trials, self.notes, shrinks)
            _fail_on(reach.faults_at_length() if is_long else reach.faults())

            self.progress.step = f"assert_model: the cache, on {n:,} tokens"
            with held_back(self.refusals):
                self._check_cache(trials, edges)

        self.progress.step = f"assert_model: generate, on {n:,} tokens"
        generation = Generation(harness, edges, self.atol)
        _fail_on(generation.faults())
        self._note_evictions(generation.small_cache())
        self.notes.update({note: set() for note in generation.notes})
        return harness

    def _trials(self, harness: Harness) -> Trials:
        depth, layers = len(harness.layers), len(self.stack)
        if layers % depth or (layers > depth and not self.is_from_config):
            raise ValueError(f"the model has {depth} layers, the stack {layers}")
        return Trials(harness, _blocks(self.stack, depth), _blocks(self.masks, depth), self.atol)

    def _check_cache(self, trials: Trials, edges: list[int]) -> None:
        try:
            _fail_on(CacheAudit(trials, edges, self.chunked).faults())
        except NoCache:
            self.notes["the model returns no cache, so decoding was not checked"] = set()
        self._note_evictions(trials.harness.small_cache())

    def _note_evictions(self, cache: Any) -> None:
        sizes = (getattr(layer, "sliding_window", None) for layer in getattr(cache, "layers", ()))
        self.evictions |= {Window(size) for size in sizes if size}


def _fail_on(lines: list[str]) -> None:
    if lines:
        raise failure(lines)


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
