"""Whether the classes that a file names are its family's. A repository may reuse a model_type."""

import re
from collections.abc import Iterable, Mapping

from . import signs
from .keys import Config, Keys, TwoSided
from .known_families import CLASS_PREFIXES

# What follows a family's name in its classes, in lower case: its body, or any head on that body.
BODY_OR_HEAD = r"(text)?(for(?!causallm.).+|((with)?lmhead|doubleheads)?model|decoder)"
# Signs, in the words of a class's name or of a key. A draft model guesses tokens for another one,
# whose hidden states it is fed, so its own layers do not bound its reach.
DRAFT = r"draft|eagle|medusa|speculat|\btarget (layers?|hidden|model)\b"
DRAFT_CLASS = rf"{DRAFT}|\bmtp\b|\bnext n\b"  # as keys, these are an ordinary model's extra layers
TWO_SIDED_KEY = r"bi ?direction|non ?causal|diffusion|\bmask token\b"
TWO_SIDED_CLASS = rf"{TWO_SIDED_KEY}|\b(bi|encoder|masked|mntp)\b"


def named_classes(config: Config) -> list[str]:
    """Those in architectures, and the models in auto_map as file.Class."""
    remote = config.get("auto_map")
    paths = remote.items() if isinstance(remote, Mapping) else ()
    models = [path for auto, path in paths if str(auto).startswith("AutoModel")]
    return [str(x).rpartition("--")[2] for x in Keys(config).items("architectures") + models]


def foreign_classes(name: str, config: Config, text: Config) -> list[str]:
    """Those that belong neither to the family of that name nor to the model around it."""
    own = [
        config["model_type"],
        re.sub("_text(_model)?$", "", name),
        CLASS_PREFIXES.get(name, name),
    ]
    # A word of the family's own name is no sign, and nor is BERT's masked head on a decoder.
    harmless = {*signs.words(" ".join(own)).split(), "masked" if text.get("is_decoder") else ""}
    foreign = []
    for path in dict.fromkeys(named_classes(config) + named_classes(text)):
        class_name = _letters(path.rpartition(".")[2])
        is_own = any(re.fullmatch(_letters(x) + BODY_OR_HEAD, class_name) for x in own)
        words = " ".join(x for x in signs.words(path).split() if x not in harmless)
        if not is_own or re.search(f"{DRAFT_CLASS}|{TWO_SIDED_CLASS}", words):
            foreign.append(path)
    return foreign


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


def check_no_draft(classes: list[str], text: Config) -> None:
    if sign := _first(DRAFT_CLASS, classes) or _first(DRAFT, _set_keys(text)):
        raise ValueError(
            f"{sign:.80} is a sign of a draft model, which reads whatever its target model has read"
        )


def check_not_two_sided(classes: list[str], text: Config) -> None:
    if sign := _first(TWO_SIDED_CLASS, classes) or _first(TWO_SIDED_KEY, _set_keys(text)):
        raise TwoSided(
            f"{classes[0]:.80} is not a class of this family, and"
            f" {'its name' if sign == classes[0] else sign:.80} is a sign of two-sided attention"
        )


def _set_keys(text: Config) -> list[str]:
    """Gemma 4's use_bidirectional_attention="vision" leaves its text causal."""
    return [str(key) for key, value in text.items() if value and value != "vision"]


def _first(pattern: str, names: Iterable[str]) -> str:
    return next((name for name in names if re.search(pattern, signs.words(name))), "")
