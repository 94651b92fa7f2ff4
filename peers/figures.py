"""Measure all that the docs and the page show of trained models: docs/data.js and needle.png."""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
import blindband as bb
from blindband.core.layers import Causal
from blindband.describe import stack_text
from peers import needle, pretrained, streamed
from peers.masked import load

DOCS = Path(__file__).parents[1] / "docs"
GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
START = "// Written by peers/figures.py, as a script: a page on disk cannot fetch.\nconst DATA = "


def distances(n: int = 256) -> dict[str, Any]:
    rows, text = [], pretrained.PROSE.read_text(encoding="utf-8")
    for name, windows in {GPT2: (8, 32, None), SMOL: (4, 8, None)}.items():
        model, tokenizer = load(name)
        own = bb.from_config(model.config.to_dict())
        x = model.get_input_embeddings()(torch.tensor([tokenizer.encode(text)[:n]]))
        for w in windows:
            stack: list[Causal] = [bb.Window(w, sinks=4)] * len(own) if w else own
            found = pretrained.gradient(model, x, stack, own=not w)
            within, bound = pretrained.distances(found, stack)
            rows.append(
                {"model": name, "stack": stack_text(stack), "within": within, "bound": bound}
            )
    return {
        "method": f"the gradient of the last top logit by each of {n} input embeddings, in float32,"
        " on peers/prose.txt; the distance that holds 99% of its norms' sum, sinks aside",
        "seeds": [],
        "rows": rows,
    }


def stored() -> Any:
    return json.loads((DOCS / "data.js").read_text(encoding="utf-8").removeprefix(START)[:-2])


def main() -> None:
    parts: dict[str, Any] = {"needle": needle.experiment, "distance": distances}
    parts |= {"loss": lambda: streamed.loss(SMOL), "retrieval": lambda: streamed.retrieval(SMOL)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, help="measure one part, and keep the others")
    only = parser.parse_args().only
    data = {name: stored()[name] for name in parts} if only else {}
    for name in [only] if only else parts:
        start, data[name] = time.monotonic(), parts[name]()
        print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)
    data |= {"torch": torch.__version__, "transformers": transformers.__version__}
    text = json.dumps(data, indent=1, default=lambda array: np.round(array, 3).tolist())
    text = re.sub(r"\[[-\d.,\s]+\]", lambda numbers: "".join(numbers[0].split()), text)
    (DOCS / "data.js").write_text(f"{START}{text};\n", encoding="utf-8")
    needle.draw(data["needle"], DOCS / "needle.png")


if __name__ == "__main__":
    main()
