"""A stack as a caller writes it, such as `(window(1024)*5, full)*10`, read into layers."""

import ast
import re
from collections.abc import Iterable
from dataclasses import fields
from fractions import Fraction
from typing import get_args

from ..core.layers import Causal, Layer
from ..core.limits import MAX_DEPTH, whole_number

StackLike = Iterable[Layer] | Layer | str
KINDS = {kind.__name__.lower(): kind for kind in get_args(Causal)}
MAX_TEXT = 500_000  # room for the deepest stack, with every layer spelled out
MAX_DIGITS = 100  # no number in range is longer, and converting a long one is slow
EXAMPLE = "as in 'window(8)*4, full'"
UNITS = {"": 1, "k": 2**10, "m": 2**20}


def typed_number(text: str) -> int:
    """A whole number as people type it: 4096, 128k, 1.5M, 131,072 or 131_072."""
    pattern = r"([-+]?(?:\d{1,3}(?:[, ]\d{3})+|\d+(?:_\d+)*|\d*\.\d+(?= ?[km]))) ?([km]?)"
    found = len(text) < MAX_DIGITS and re.fullmatch(pattern, text.strip().lower())
    value = Fraction(re.sub("[, _]", "", found[1])) * UNITS[found[2]] if found else None
    if value is None or value.denominator != 1:
        raise ValueError(f"{text!r:.40} is not a whole number like 4096 or 128k")
    return int(value)


def layers_of(stack: StackLike) -> list[Layer]:
    """Takes a list of layers, one layer, or stack text."""
    if isinstance(stack, str):
        return list(parse(stack))
    layers = list(stack) if isinstance(stack, Iterable) else [stack]
    whole_number("the number of layers", len(layers), most=MAX_DEPTH)
    for layer in layers:
        if not isinstance(layer, Layer):
            raise ValueError(f"a stack holds layers, such as Full(), not {layer!r:.60}")
    return layers


def parse(text: str) -> list[Causal]:
    """The layers that stack text names. The text is parsed, never evaluated."""
    if not isinstance(text, str) or not 0 < len(text.strip()) <= MAX_TEXT:
        raise ValueError(f"stack text is 1 to {MAX_TEXT:,} characters, {EXAMPLE}")
    if "#" in text:  # if a shell or YAML has joined the lines, it hides the layers after it
        raise ValueError("stack text cannot hold a comment: remove each # and its remark")
    typed = " ".join(text.split())
    if re.search(r"(?i)\bglobal\b", typed):  # Python's parser would only call it invalid syntax
        raise ValueError("stack text: 'global' is not a layer; for global attention, write full")
    if grouped := re.search(r"(?i)(?<![*\w])\d+,\d{3}(?= ?[km]? ?[,)])", typed):
        raise ValueError(
            f"stack text: {grouped[0]} is one number or two; drop the comma, or name the argument"
        )
    with_unit = r"(?i)(?<![\w.])[\d.][\d._]{0,99}(e[-+]?\d+)? ?[km]\b"
    source = re.sub(with_unit, lambda found: str(typed_number(found[0])), typed).lower()
    try:
        return _layers(ast.parse(source, mode="eval").body)
    except SyntaxError as error:
        raise ValueError(f"stack text {typed!r:.60}: {error.msg}; write it {EXAMPLE}") from None
    except (RecursionError, MemoryError):
        raise ValueError("stack text is nested too deeply") from None


def _layers(node: ast.expr) -> list[Causal]:
    match node:
        case ast.Tuple(parts) | ast.List(parts) if parts:
            stack: list[Causal] = []
            for part in parts:
                stack += _layers(part)
                whole_number("the number of layers", len(stack), most=MAX_DEPTH)
            return stack
        case ast.BinOp(left, ast.Mult(), right):
            if isinstance(left, ast.Constant):
                left, right = right, left
            stack, times = _layers(left), whole_number("a repeat count", _value(right))
            whole_number("the number of layers", len(stack) * times, most=MAX_DEPTH)
            return stack * times
        case ast.Name(name) if name in KINDS:
            return [_layer(name, [], [])]
        case ast.Call(ast.Name(name), args, keywords) if name in KINDS:
            return [_layer(name, args, keywords)]
    raise ValueError(
        f"stack text: {ast.unparse(node)!r:.60} is not a layer; use {', '.join(KINDS)},"
        " joined by commas and repeated by *"
    )


def _layer(name: str, args: list[ast.expr], keywords: list[ast.keyword]) -> Causal:
    named = {str(keyword.arg): _value(keyword.value) for keyword in keywords}
    if len(named) < len(keywords):
        raise ValueError(f"stack text: {name} is given the same argument twice")
    try:
        layer: Causal = KINDS[name](*map(_value, args), **named)
    except TypeError as error:
        takes = ", ".join(field.name for field in fields(KINDS[name]))
        raise ValueError(f"stack text: {name}({takes}){str(error).partition('()')[2]}") from None
    return layer


def _value(node: ast.expr) -> object:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name("none"):
            return None
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
    raise ValueError(f"stack text: expected a number, not {ast.unparse(node)!r:.60}")
