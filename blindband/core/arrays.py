"""Other libraries' arrays, to NumPy and back. None is imported here until its user has done so."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .intervals import Bools, Ints

Array = Any  # NumPy's, PyTorch's or JAX's
MaskRule = Callable[[Any, Any, Any, Any], Any]
CLASSES = {"torch": "Tensor", "jax": "Array", "transformers": "PreTrainedModel"}


def is_from(library: str, thing: object) -> bool:
    return isinstance(thing, getattr(sys.modules.get(library), CLASSES[library], ()))


def check_supported(name: str, array: Array) -> None:
    """Refuse an array, such as MLX's or CuPy's, that NumPy can neither read nor imitate."""
    if isinstance(array, np.ndarray) or is_from("torch", array) or is_from("jax", array):
        return
    with suppress(TypeError, ValueError, RuntimeError):
        if not hasattr(array, "dtype") or np.asarray(array).dtype == array.dtype:
            return
    raise ValueError(
        f"{name} is of type {type(array).__module__}.{type(array).__name__}, but only the arrays of"
        " NumPy, PyTorch and JAX are supported. Pass one of those, and convert inside your function"
    )


def host(array: Array) -> NDArray[Any]:
    """The values in NumPy. Floats that NumPy lacks, such as bfloat16, become float32."""
    if is_from("torch", array):
        narrow = array.is_floating_point() and array.element_size() < 4
        array = (array.float() if narrow else array).numpy(force=True)
    values = np.asarray(array)
    return values.astype(np.float32) if values.dtype.name.startswith(("bf", "float8")) else values


def like(template: Array, values: ArrayLike) -> Array:
    """A new array of these values, with the template's library, shape, type, layout and device."""
    if is_from("torch", template):
        torch = sys.modules["torch"]
        given = torch.from_numpy(np.require(values, None, ["C", "W"]))
        if template.device.type != "mps":  # Apple's GPUs have no float64
            given = given.to(template.device)  # else the host would broadcast and convert them
        return torch.empty_like(template).copy_(given)
    own = np.empty(template.shape, template.dtype)
    own[...] = np.asarray(values).astype(own.dtype, copy=False)
    if is_from("jax", template):
        # A function may shard an array only if that is not committed to a device already.
        return sys.modules["jax"].device_put(own, template.sharding if template.committed else None)
    return own


def lent(array: Array) -> Array:
    """The same memory and strides, with no gradient asked for.

    JAX's arrays have no strides, and a function may delete its arguments, so they are copied.
    """
    if is_from("jax", array):
        return array.copy()
    return array.detach() if is_from("torch", array) else array


def finfo(array: Array) -> Any:
    """The limits of an array's float type."""
    library = "torch" if is_from("torch", array) else "ml_dtypes"  # JAX's bfloat16 comes from there
    return sys.modules.get(library, np).finfo(array.dtype)


def least_number(limits: Any) -> float:
    """The least positive number of the float type that has these limits."""
    return float(limits.tiny) * float(limits.eps)


def no_grad(array: Array) -> AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if is_from("torch", array) else nullcontext()


def _on_tensors(rule: MaskRule, b: int, h: int, q: Ints, k: Ints) -> Array:
    """Call a rule as FlexAttention does, with whatever it has captured copied to the CPU."""
    import torch
    from torch.nn.attention.flex_attention import create_mask
    from torch.utils._pytree import tree_map_only

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, f: Any, _: Any, args: Any = (), options: Any = None) -> Any:
            args, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, options or {}))
            return f(*args, **options)

    rows, keys = torch.tensor(q[:, 0]), torch.tensor(k)

    def on_grid(row: Any, head: Any, i: Any, j: Any) -> Any:
        with OnCpu():
            return rule(row + b, head + h, rows[i], keys[j])

    return create_mask(on_grid, 1, 1, len(rows), len(keys), "cpu")[0, 0]


def rule_answers(rule: MaskRule, b: int, h: int, q: Ints, k: Ints) -> Bools:
    """A FlexAttention-style rule's answers, for a column of queries and a row of keys."""
    allowed = np.zeros((len(q), len(k)), dtype=bool)
    try:
        try:
            allowed |= host(rule(np.int64(b), np.int64(h), q, k[None, :]))
        except Exception:
            if "torch" not in sys.modules:
                raise
            allowed |= host(_on_tensors(rule, b, h, q, k))
    except Exception as error:
        raise ValueError(
            "a Mask's rule(b, h, q, kv) must turn NumPy or torch indices into booleans,"
            f" with & | ~ for and, or, not: {error}"
        ) from error
    return allowed


def rule_uses(rule: MaskRule, name: str) -> bool:
    """Whether a rule's answer is made from its argument "b" or "h".

    An index past the end of a captured table would end the process's use of a GPU, so only 0 is
    asked about: twice over, along an extra axis, which a rule that uses it passes on or trips over.
    """

    def doubled(b: Any, h: Any, q: Any, kv: Any) -> Any:
        given = {"b": b, "h": h}
        given[name] = given[name][None, None, None][[0, 0]]
        return rule(given["b"], given["h"], q, kv)

    first = np.zeros(1, dtype=np.int64)
    rule_answers(rule, 0, 0, first[:, None], first)
    try:
        rule_answers(doubled, 0, 0, first[:, None], first)
    except ValueError:
        return True
    return False
