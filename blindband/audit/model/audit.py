"""Hold a transformers model against its stack: each layer alone, its cache, then `generate`.

All three are tried twice: at every position of a short sequence, and then on a long one. runs.py
says what each run does.
"""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ...core.arrays import is_from, no_grad
from ...core.layers import Chunk, Layer, Window
from ...core.stacks import check_context
from ...progress import Progress
from ...read.config import read_config
from ...read.text import StackLike, layers_of
from ...read.unknown_family import DECODER_CLASS
from ..length import refuse_if_nothing_is_evicted
from ..messages import failure, held_back
from ..plan import edges_of
from ..precision import check_atol
from ..schedules import FEW_TOKENS, PAST_AN_EDGE
from ..tf32 import without_tf32
from .caching import CacheAudit
from .forcing import own_setting, small_caches
from .generate import Generation
from .harness import Harness, NoCache
from .judge import Judge
from .layerwise import LayerReach, Notes
from .positions import Positions, scan_chunk_size, text_config
from .runs import FEW_SHRINKS, SHRINKS, Run, long_run, short_run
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
    reading = read_config(_live_config(model), "stack=") if stack is None else None
    layers: Sequence[Layer] = reading.stack if reading else layers_of(stack or [])
    masks: Sequence[Layer] | None = reading.masks if reading else None
    audit = ModelAudit(model, layers, masks, Positions(model, n), chunked, atol)
    with _evaluating(model), without_tf32(), audit.progress.shown():
        audit.check_a_short_run()
        audit.check_a_long_run()
    audit.refuse_if_unjudged()
    for caveat in audit.caveats():
        warnings.warn(caveat, stacklevel=2)


class ModelAudit:
    def __init__(
        self,
        model: Any,
        stack: Sequence[Layer],
        masks: Sequence[Layer] | None,
        positions: Positions,
        chunked: bool,
        atol: float | None,
    ) -> None:
        self.model = model
        self.stack = stack
        self.masks = masks or stack  # the config's word on layers that reuse keys
        self.is_from_config = masks is not None
        self.positions = positions
        self.chunked = chunked
        self.atol = atol
        self.progress = Progress()
        self.prefill_chunk = own_setting(model, "prefill_chunk_size")
        self.bounds = list(self.masks)  # and, after the short run, what the caches say they keep
        self.n = positions.short(self.masks)  # of the latest run
        self.notes: Notes = defaultdict(set)
        self.refusals: list[ValueError] = []

    def check_a_short_run(self) -> None:
        shrinks = FEW_SHRINKS if self.positions.has_far_edges(self.masks) else SHRINKS
        run = short_run(self.n, self.masks, self.chunked, shrinks)
        harness = self._check(run, LayerReach.faults)
        for cache in small_caches(harness):
            sizes = {getattr(x, "sliding_window", None) for x in getattr(cache, "layers", ())}
            self.bounds += [Window(size) for size in sizes if size]

    def check_a_long_run(self) -> None:
        """A prompt's first chunk and a scan's each end at an edge too."""
        sizes = self.prefill_chunk, scan_chunk_size(self.model.config, self.stack)
        bounds = [*self.bounds, *(Chunk(size) for size in sizes if size)]
        short, n = self.n, self.positions.long(bounds)
        if n > short:
            self.n = n
            unpassed = [x for x in edges_of(bounds) if short - PAST_AN_EDGE < x < n]
            run = long_run(n, self.masks, self.chunked, unpassed or [n - PAST_AN_EDGE])
            self._check(run, LayerReach.faults_at_length)

    def refuse_if_unjudged(self) -> None:
        if self.refusals:
            raise self.refusals[0]
        self.positions.refuse_too_wide(self.bounds)
        refuse_if_nothing_is_evicted(self.positions.reachable(self.bounds), self.n, "n")

    def caveats(self) -> list[str]:
        """Where both runs found the same thing, only the first says so."""
        by_title: dict[str, str] = {}
        for note, layers in self.notes.items():
            title, *lines = note.splitlines()
            where = f", in layers {sorted(layers)}" if layers else ""
            by_title.setdefault(title, "\n".join([title + where, *lines]))
        caveats = list(by_title.values())

        size = self.prefill_chunk
        if size and self.positions.reachable([Chunk(size)]) and self.n - FEW_TOKENS <= size:
            caveats.append(f"no prompt was longer than the model's prefill_chunk_size, {size}")
        return caveats

    def _check(self, run: Run, reach_faults: Callable[[LayerReach], list[str]]) -> Harness:
        """Raises at the first fault."""
        check_context(self.stack, run.n)
        with ExitStack() as hooks:
            self.progress.step = f"assert_model: each layer's reach, on {run.n:,} tokens"
            harness = Harness(self.model, run, hooks)
            trials, judge = self._trials(harness, run), Judge(harness, self.atol)
            _fail_on(reach_faults(LayerReach(trials, self.notes)))

            self.progress.step = f"assert_model: the cache, on {run.n:,} tokens"
            with held_back(self.refusals):
                self._check_cache(trials, judge)

        self.progress.step = f"assert_model: generate, on {run.n:,} tokens"
        generation = Generation(harness, run, self.masks, judge)
        generation.check()
        self.notes.update({note: set() for note in generation.notes + judge.caveats()})
        return harness

    def _trials(self, harness: Harness, run: Run) -> Trials:
        depth, layers = len(harness.layers), len(self.stack)
        if layers % depth or (layers > depth and not self.is_from_config):
            raise ValueError(f"the model has {depth} layers, the stack {layers}")
        blocks, masks = _blocks(self.stack, depth), _blocks(self.masks, depth)
        return Trials(harness, run, blocks, masks, self.atol)

    def _check_cache(self, trials: Trials, judge: Judge) -> None:
        try:
            _fail_on(CacheAudit(trials, judge).faults())
        except NoCache:
            note = "the model returns no cache that its forward names, so decoding was not checked"
            self.notes[note] = set()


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
                f"{type(model).__name__} is a wrapper. Only the transformers model inside will be"
                " checked, which holds a LoRA adapter but not a tuned prompt: pass"
                f" model.get_submodule({name!r})"
            )
    raise ValueError("assert_model takes a transformers model; assert_stream takes any function")


def _live_config(model: Any) -> Any:
    """A config names the classes that it was saved from, which need not be this model's."""
    config = copy.deepcopy(model.config)
    for part in (text_config(config), config):
        part.architectures = part.auto_map = None
    classes = [kind.__name__ for kind in type(model).__mro__]
    heads = [name for name in classes if re.search(DECODER_CLASS, name)]
    config.architectures = heads[-1:]  # the class that any subclass of the user's began from
    return config


def _blocks(stack: Sequence[Layer], depth: int) -> list[Block]:
    each = len(stack) // depth
    return [tuple(stack[start : start + each]) for start in range(0, len(stack), each)]
