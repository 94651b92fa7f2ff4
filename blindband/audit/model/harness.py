"""Running a transformers model with every layer fed an input of our own."""

import inspect
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...core.arrays import Array, finfo, host, is_from, like
from ...core.intervals import Bools, Floats, Ints
from ..differences import Outputs, steady_features
from ..messages import CallFailed, attempt
from ..precision import FLOAT32, precision_with
from ..schedules import Call
from .positions import text_config
from .runs import Run

CACHES = ("cache", "past_key_values", "cache_params", "state")  # by family and by version
EMBEDDING, FINAL = "the embedding", "the final output"  # the parts beside the layers' numbers
# In a module's name. The router in Gemma 3n's altup blends streams, and chooses no expert.
EXPERT_MODULE = re.compile(r"expert|moe|^(?!.*altup).*router")
FIRST_WORD, WORDS = 3, 96  # ids below are often special, and so are the last ones
KEPT_FEATURES = 256  # of the logits, which can be very many; and of a long run's states


class NoCache(Exception):
    """The model hands back no cache that it would take again."""


@dataclass(frozen=True)
class Inputs:
    tokens: Ints
    states: Sequence[Floats] | None  # what each layer is fed instead of its own input
    with_positions: bool = True  # else the model is left to count them, as in a plain loop


class Harness:
    """Hooks that feed every layer an input of our own, and keep what each makes of it."""

    def __init__(self, model: Any, run: Run, undo: ExitStack) -> None:
        self.torch = sys.modules["torch"]
        self.model = model
        self.text_config = text_config(model.config)
        self.n = run.n
        self.saves_memory = run.saves_memory
        self.takes = _keywords_of(model)
        self.has_experts = any(EXPERT_MODULE.search(name) for name, _ in model.named_modules())
        table = model.get_input_embeddings().weight
        self.device = "cpu" if table.is_meta else table.device  # offloaded weights come when used
        self.words = _ordinary_words(model.config, self.text_config, len(table))
        self.at = slice(0, self.n)  # the positions of the call in progress
        self.fed: Sequence[Floats] | None = None
        self.kept: Outputs = {}
        self.axes: dict[Any, int] = {}  # where each part has its positions
        self.barred: Bools | None = None  # the tokens that the model never gives

        if self.saves_memory and (head := model.get_output_embeddings()):
            # With logits_to_keep, Gemma 4 would skip the other positions in its last layers too.
            undo.enter_context(head.register_forward_pre_hook(_last_position_only))
        calls, eps, out = self._trace()
        self.vocabulary = out.logits.shape[-1] if "logits" in out else len(table)
        self.precision = precision_with(eps)
        self.layers = self._layers(calls)
        for k, layer in enumerate(self.layers):
            enter, leave = partial(self._enter, k), partial(self._leave, k)
            undo.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            undo.enter_context(layer.register_forward_hook(leave))

    def _trace(self) -> tuple[list[Any], float, Any]:
        """The modules that one pass calls, the coarsest type that any returns, and its result."""
        calls, epsilons = [], [FLOAT32.eps]  # float64 models norm in float32

        def note(module: Any, args: Any, out: Any) -> None:
            calls.append(module)
            if is_from("torch", out) and out.is_floating_point() and out.element_size() > 1:
                epsilons.append(float(finfo(out).eps))

        with ExitStack() as undo:
            for module in self.model.modules():
                undo.enter_context(module.register_forward_hook(note))
            try:
                out = self._call(Inputs(np.resize(self.words, self.n), None), use_cache=False)
            except CallFailed as error:
                raise ValueError(f"on {self.n} tokens and no cache, {error}") from error.__cause__
        return calls, max(epsilons), out

    def _layers(self, calls: list[Any]) -> Any:
        """The largest list of modules that was run; or its attention, if that has a list apart."""
        called, lists = set(calls), dict[str, Any]()
        for name, module in self.model.named_modules():
            is_outermost = not any(name.startswith(f"{outer}.") for outer in lists)
            if isinstance(module, self.torch.nn.ModuleList) and is_outermost and called & {*module}:
                lists[name] = module

        def rank(name: str) -> tuple[bool, int]:
            return name.endswith("attentions"), sum(x.numel() for x in lists[name].parameters())

        layers = lists[max(lists, key=rank)] if lists else []
        if not layers or any(calls.count(layer) > 1 for layer in layers):
            raise ValueError("the model does not run one list of layers once; use assert_stream")
        return layers

    def tensor(self, values: Ints) -> Any:
        return self.torch.tensor(values, device=self.device)

    def _call(self, inputs: Inputs, **options: Any) -> Any:
        places = self.torch.arange(self.at.start, self.at.stop, device=self.device)
        if "position_ids" in self.takes and inputs.with_positions:
            options["position_ids"] = places[None]
        if "cache_position" in self.takes and "cache_params" in options:
            # transformers 4's Mamba must be told, and counts its convolution's slots first.
            options["cache_position"] = places + self.text_config.conv_kernel
        elif "cache_position" in self.takes and inputs.with_positions:
            options["cache_position"] = places
        ids = self.tensor(inputs.tokens[None, self.at])
        return attempt("the model", self.model, input_ids=ids, return_dict=True, **options)

    def _by_position(self, part: Any, states: Array) -> Floats:
        """(positions, features). Some models keep several streams, on either side of those."""
        values = host(states)
        if part not in self.axes:  # the first pass is over all n positions
            self.axes[part] = next((x for x in (-2, 1, 0) if values.shape[x] == self.n), -2)
        values = np.moveaxis(values, self.axes[part], 0)
        if len(values) != self.at.stop - self.at.start:
            raise ValueError("a layer does not keep one state for each token that it is given")
        return values.reshape(len(values), -1).astype(np.float64)

    def _enter(self, k: int, layer: Any, args: Any, options: Any) -> Any:
        states = args[0] if args else options["hidden_states"]
        if EMBEDDING not in self.kept:
            self.kept[EMBEDDING] = self._by_position(EMBEDDING, states)
        if self.fed is None:
            return None
        by_position = states.movedim(self.axes[EMBEDDING], 0)
        values = self.fed[k][self.at].reshape(by_position.shape)
        ours = like(states, np.moveaxis(values, 0, self.axes[EMBEDDING]))
        return ((ours, *args[1:]), options) if args else (args, options | {"hidden_states": ours})

    def _leave(self, k: int, layer: Any, args: Any, out: Any) -> None:
        states = self._by_position(k, out[0] if isinstance(out, tuple | list) else out)
        self.kept[k] = _pooled(states) if self.saves_memory else states

    def advance(self, inputs: Inputs, start: int, call: Call, out: Any) -> tuple[Outputs, Any]:
        """One call. The state is what the model returned last."""
        options = {"use_cache": call.tokens < self.n}
        if out is not None:
            # A keyword that the model does not name would be ignored in silence.
            name = next((x for x in CACHES if x in self.takes and out.get(x) is not None), None)
            if not name:
                raise NoCache
            options[name] = out[name]
        self.at = slice(start, start + call.tokens)
        self.fed = inputs.states
        self.kept = {}
        out = self._call(inputs, **options)
        if not self.saves_memory:
            self.kept[FINAL] = self._final(out)
        return self.kept, out

    def _final(self, out: Any) -> Floats:
        final = next((out[x] for x in ("logits", "last_hidden_state") if x in out), out[0])
        logits = self._by_position(FINAL, final)
        if self.barred is None:  # the first pass is over all n positions
            self.barred = steady_features(logits)
        logits[self.barred | np.isneginf(logits)] = 0
        return _pooled(logits)


def cache_in(out: Any) -> Any:
    """The cache in what a model or `generate` returned, or None."""
    cache = next((out[x] for x in CACHES if out.get(x) is not None), None)
    return getattr(cache, "self_attention_cache", cache)


def _keywords_of(model: Any) -> set[str]:
    """Those that its forward names. One with **kwargs is taken to pass them on to its parent's."""
    names = {*inspect.signature(model.forward).parameters}
    for kind in (x for x in type(model).__mro__ if "forward" in vars(x)):
        parameters = inspect.signature(kind.forward).parameters  # type: ignore[attr-defined]
        names |= {*parameters}
        if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
            break
    return names


def _last_position_only(head: Any, args: Any) -> Any:
    return (args[0][..., -1:, :], *args[1:]) if args else None


def _pooled(rows: Floats) -> Floats:
    """The means of neighbouring features."""
    size = 1 + rows.shape[1] // KEPT_FEATURES
    return np.add.reduceat(rows, range(0, rows.shape[1], size), axis=1) / size


def _ordinary_words(config: Any, text: Any, vocabulary: int) -> Ints:
    keys = {**config.to_dict(), **text.to_dict()}
    special = [x for key, x in keys.items() if key.endswith(("token_id", "_index"))]
    words = [x for x in range(vocabulary)[FIRST_WORD:][:WORDS] if x not in special]
    return np.array(words or range(vocabulary))
