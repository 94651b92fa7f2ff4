"""Running a transformers model with every layer fed an input of our own."""

import inspect
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from ..core.arrays import Array, finfo, host, like, no_grad
from ..core.intervals import Floats

CACHES = ("cache", "past_key_values", "cache_params", "state")  # by family and by version
Outputs = dict[int, Floats]  # by layer; -1 is what the first layer would have been given


class NoCache(Exception):
    """The model hands back no cache that it would take again."""


class Harness:
    """Hooks that feed every layer an input of our own, and keep what each makes of it."""

    def __init__(self, model: Any, n: int, undo: ExitStack) -> None:
        self.model, self.n = model, n
        table = model.get_input_embeddings().weight
        self.takes = {*inspect.signature(model.forward).parameters}
        self.takes |= {*inspect.signature(type(model).forward).parameters}
        self.torch = sys.modules["torch"]
        words = np.random.default_rng(0).integers(min(3, len(table) - 1), min(len(table), 99), n)
        self.ids = self.torch.tensor(words[None], device=table.device)
        self.eps = max(float(finfo(table).eps), 2.0**-23)  # float64 models norm in float32
        self.at, self.kept = slice(0, n), dict[int, list[Floats]]()
        self.fed: Sequence[Floats] | None = None
        undo.enter_context(no_grad(table))
        self.layers = self._layers()
        for k, layer in enumerate(self.layers):
            undo.enter_context(
                layer.register_forward_pre_hook(partial(self._enter, k), with_kwargs=True)
            )
            undo.enter_context(layer.register_forward_hook(partial(self._leave, k)))

    def _layers(self) -> Any:
        """The largest list of modules that a pass over text goes through."""
        lists = [x for x in self.model.modules() if isinstance(x, self.torch.nn.ModuleList)]
        called: list[Any] = []
        with ExitStack() as undo:
            for module in {module for x in lists for module in x if module is not None}:
                undo.enter_context(module.register_forward_hook(lambda m, *_: called.append(m)))
            self._call(use_cache=False)
        used = [x for x in lists if set(called) & set(x)]
        layers: Any = max(used, key=lambda x: sum(p.numel() for p in x.parameters()), default=[])
        if not layers or any(called.count(layer) > 1 for layer in layers):
            raise ValueError("the model does not run one list of layers once; use assert_reach")
        return layers

    def _call(self, **options: Any) -> Any:
        places = self.torch.arange(self.at.start, self.at.stop, device=self.ids.device)
        known = {"position_ids": places[None], "cache_position": places, "logits_to_keep": 1}
        options |= {name: value for name, value in known.items() if name in self.takes}
        return self.model(input_ids=self.ids[:, self.at], return_dict=True, **options)

    def _by_position(self, states: Array) -> Floats:
        """(positions, features), from (..., positions, width); Gemma 3n has four such streams."""
        values = host(states)
        return np.moveaxis(values, -2, 0).reshape(values.shape[-2], -1).astype(np.float64)

    def _enter(self, k: int, layer: Any, args: Any, options: Any) -> Any:
        states = args[0] if args else options["hidden_states"]
        if not k:
            self.kept.setdefault(-1, []).append(self._by_position(states))
        if self.fed is None:
            return None
        x = self.fed[k][self.at].reshape(-1, *states.shape[:-2], states.shape[-1])
        ours = like(states, np.moveaxis(x, 0, -2))
        return ((ours, *args[1:]), options) if args else (args, options | {"hidden_states": ours})

    def _leave(self, k: int, layer: Any, args: Any, out: Any) -> None:
        states = out[0] if isinstance(out, tuple | list) else out
        self.kept.setdefault(k, []).append(self._by_position(states))

    def run(self, fed: Sequence[Floats] | None, prefill: int | None = None) -> Outputs:
        """One pass; or that long a prefill and then a token at a time."""
        self.fed, self.kept, self.at = fed, {}, slice(0, prefill or self.n)
        out = self._call(use_cache=bool(prefill))
        for i in range(prefill or self.n, self.n):
            # A keyword that the model does not name is ignored in silence.
            name = next((x for x in CACHES if x in self.takes and out.get(x) is not None), None)
            if not name:
                raise NoCache
            self.at = slice(i, i + 1)
            out = self._call(use_cache=True, **{name: out[name]})
        return {k: np.concatenate(parts) for k, parts in self.kept.items()}
