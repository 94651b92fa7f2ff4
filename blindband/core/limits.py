"""How large a question may be, and the check that holds a number to its range."""

from numbers import Integral

import numpy as np

MAX_DEPTH = 10_000
MAX_CONTEXT = 2**40  # sums of positions stay far inside int64
MAX_SCATTERED = 2**22  # strides and dilations leave up to one interval for every two positions
MAX_MASKED = 2**15  # a Mask is asked about every pair


def whole_number(name: str, value: object, least: int = 1, most: int = MAX_CONTEXT) -> int:
    """value as an int, if it is a whole number in range."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r:.40}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least:,} to {most:,}, not {value}")
    return int(value)


def check_memory(what: str, size: int) -> None:
    """Refuse now a job of that many bytes, if the system would not give them later."""
    try:
        np.empty(size, dtype=np.uint8)  # asked for, and never touched
    except MemoryError:
        raise ValueError(
            f"{what} needs about {size / 2**30:.1f} GiB of memory, which cannot be had here"
        ) from None


def position_in(n: int, position: object, name: str = "position") -> int:
    """Counted from 0, where a negative one was counted from the end."""
    return whole_number(name, position, -n, n - 1) % n


def check_fields(layer: object, **least: int) -> None:
    """Validate a layer's integer fields. NumPy's integers become ints, which cannot overflow."""
    for field, bound in least.items():
        name = f"{type(layer).__name__.lower()}'s {field}"
        object.__setattr__(layer, field, whole_number(name, getattr(layer, field), bound))
