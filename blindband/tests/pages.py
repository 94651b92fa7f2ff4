"""The examples in the README and the docs, for tests to run."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TEXT = "".join(page.read_text(encoding="utf-8") for page in PAGES)


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


def examples(with_peers):
    heavy = re.compile("torch|jax|transformers")
    return [code for code in blocks("python") if bool(heavy.search(code)) == with_peers]


def run_example(code):
    """It must fail with the text that is shown right after it, and pass if there is none."""
    shown = re.match(r"```\n\n```text\n(.*?)\n```", TEXT.partition(code)[2], re.DOTALL)
    try:
        exec(code, {})
        outcome = None
    except AssertionError as error:
        outcome = f"AssertionError: {error}"
    assert outcome == (shown and shown[1]), outcome
