"""Stacks, intervals and counts, written for a reader."""

from collections.abc import Sequence
from dataclasses import fields

from .core.intervals import Spans
from .core.layers import Layer, Mask

MAX_SPANS = 4  # intervals that are written out; of more, the middle ones are counted


def _word(layer: Layer) -> str:
    if isinstance(layer, Mask):
        return "mask"
    args = [
        f"{field.name}={value}" if place else str(value)
        for place, field in enumerate(fields(layer))
        if (value := getattr(layer, field.name)) != field.default
    ]
    return type(layer).__name__.lower() + (f"({', '.join(args)})" if args else "")


def _widest_repeat(line: str, at: int) -> tuple[int, int]:
    """Of the repeats that start here, the one that covers most: its unit's length and its count."""
    length, times = 1, 1
    again = line.find(line[at], at + 1)
    while 0 < again <= (len(line) + at) // 2:
        period, count = again - at, 1
        while line.startswith(line[at:again], at + count * period):
            count += 1
        if count > 1 and count * period > length * times:
            length, times = period, count
        again = line.find(line[at], again + 1)
    return length, times


def stack_text(stack: Sequence[Layer]) -> str:
    """The stack as text, with its repeats folded."""
    letters = {layer: chr(code) for code, layer in enumerate(set(stack))}
    line = "".join(letters[layer] for layer in stack)  # a letter a layer, for quick comparing
    parts, at = [], 0
    while at < len(line):
        length, times = _widest_repeat(line, at)
        unit = _word(stack[at]) if length == 1 else f"({stack_text(stack[at : at + length])})"
        parts.append(unit if times == 1 else f"{unit}*{times}")
        at += length * times
    return ", ".join(parts)


def spans_text(spans: Spans) -> str:
    if len(spans) <= MAX_SPANS:
        return " ".join(f"[{lo}, {hi}]" for lo, hi in spans) or "nothing"
    return f"{spans_text(spans[:2])} ... {len(spans) - 3:,} more ... {spans_text(spans[-1:])}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
