"""Making float32 mean float32 while an audit runs.

A GPU may multiply float32 arrays in TF32, which rounds as float16 does. It does so only for some
shapes, so a right cache would differ from one pass.
"""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def without_tf32() -> Iterator[None]:
    """In each library that is loaded, as a step may use one that x does not come from."""
    with ExitStack() as undo:
        if torch := sys.modules.get("torch"):
            _turn_off_in_torch(torch, undo)
        if jax := sys.modules.get("jax"):
            undo.enter_context(jax.default_matmul_precision("highest"))
        yield


def _turn_off_in_torch(torch: Any, undo: ExitStack) -> None:
    """torch has two sets of flags. Setting an older one sets some newer ones too, and reading it
    raises where they disagree. Users' code and torch.compile read it, so both sets are turned off.
    """
    cudnn, newer = torch.backends.cudnn, _newer_flags(torch.backends)
    for flag in newer:
        undo.callback(_put_back, flag, flag.fp32_precision)
        flag.fp32_precision = "ieee"  # so that the older ones can be read

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch 2.9 calls the older ones deprecated
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(setattr, cudnn, "allow_tf32", _older_flag_is_on(cudnn))
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False

    for flag in newer:  # the last line has left cuDNN's to follow their parents, which may be on
        flag.fp32_precision = "ieee"


def _newer_flags(backends: Any) -> list[Any]:
    """A GPU's and a CPU's. torch before 2.9 has none."""
    if not hasattr(backends, "fp32_precision"):
        return []
    cuda, cudnn, cpu = backends.cuda, backends.cudnn, backends.mkldnn
    return [cuda.matmul, cudnn.conv, cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn]


def _older_flag_is_on(cudnn: Any) -> bool:
    try:
        return bool(cudnn.allow_tf32)
    except RuntimeError:  # it disagrees with the newer ones, which are off by now
        return True


def _put_back(flag: Any, value: str) -> None:
    """A flag that is "none" reads as its parent does, such as `torch.backends.fp32_precision`. It
    is left to follow its parent if that gives the value."""
    flag.fp32_precision = "none"
    if flag.fp32_precision != value:
        flag.fp32_precision = value
