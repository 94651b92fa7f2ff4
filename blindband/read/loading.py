"""Where a config comes from, and what to do next when it cannot be had or read."""

import json
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from .keys import Config

MAX_BYTES = 2**24  # far above any config.json, and far below any file of weights
MODEL_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.gguf)")  # gpt2, google/gemma-2-9b


@runtime_checkable
class ConfigObject(Protocol):
    """As transformers' configs are."""

    def to_dict(self) -> Config: ...


Source = str | os.PathLike[str] | Config | ConfigObject


@dataclass(frozen=True)
class Advice:
    """The next step after a refusal, in the terms of whoever asked."""

    no_rule: str
    two_sided: str
    model_name: Callable[[str], str]
    gguf_file: Callable[[Path], str]


def gguf_call(path: Path) -> str:
    return f"transformers.AutoConfig.from_pretrained({str(path.parent)!r}, gguf_file={path.name!r})"


IN_PYTHON = Advice(
    no_rule="write its layers as stack text instead, as in 'window(4096)*32'",
    two_sided="a Mask can describe two-sided attention",
    model_name=lambda name: f"pass transformers.AutoConfig.from_pretrained({name!r})",
    gguf_file=lambda path: f"pass {gguf_call(path)}",
)


def load(source: Source, advice: Advice) -> Config:
    """The keys of a dict, a config object, a file, or a folder's config.json."""
    if isinstance(source, Mapping):
        return source
    if isinstance(source, ConfigObject):
        return source.to_dict()
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a config is a path, a dict or a model's .config, not {source!r:.40}")
    path = Path(os.path.expanduser(source))
    try:
        if not path.exists() and MODEL_NAME.fullmatch(os.fspath(source)):
            step = advice.model_name(os.fspath(source))
            raise ValueError(f"there is no file or folder {path}. If it is a model's name, {step}")
        if path.is_dir():
            path /= "config.json"
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(b"GGUF"):
        raise ValueError(f"{path} is a GGUF file, not a config.json: {advice.gguf_file(path)}")
    if len(data) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES >> 20} MB, too large for a config.json")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds no JSON object with a model_type; {advice.no_rule}")
    return config
