"""The examples in the README and the docs, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(language):
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
