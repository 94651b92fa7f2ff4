"""What a reader can do with the page, and see on it."""

import json
import re
from pathlib import Path

import numpy as np

DOCS = Path(__file__).parents[3] / "docs"
URL = (DOCS / "index.html").as_uri()
PHONE = {"width": 380, "height": 640}


def visit(page, settings):
    """Follow a link, given as its fragment or as a dict."""
    if isinstance(settings, dict):
        settings = "&".join(f"{key}={value}" for key, value in settings.items())
    page.evaluate(
        """fragment => new Promise(done => {
            history.replaceState(null, "", "#elsewhere");
            addEventListener("hashchange", done, {once: true});
            location.hash = fragment;
        })""",
        settings,
    )


def findings(page):
    """Each figure's sentences."""
    return page.evaluate("""() => Object.fromEntries([...document.querySelectorAll("figure")].map(
        x => [x.id, [...x.querySelector("figcaption").children].map(y => y.textContent)]))""")


def results(page):
    """All of each figure but its controls."""
    return page.evaluate("""() => Object.fromEntries([...document.querySelectorAll("figure")].map(
        x => [x.id, [...x.children].slice(1).map(y => y.innerHTML).join()]))""")


def settings(page):
    return page.evaluate("settings")


def numbers(text):
    return [int(x.replace(",", "")) for x in re.findall(r"\d[\d,]*(?<!,)", text)]


def control(page, figure, key, kind="range"):
    return page.locator(f"#{figure} [data-control={key}] [type={kind}]")


def type_in(page, figure, key, text):
    control(page, figure, key, "text").fill(text)
    control(page, figure, key, "text").press("Enter")


def ticks(page, figure):
    """A function from a value on a figure's bottom axis to its pixel, read off the axis' labels."""
    labels = page.eval_on_selector_all(
        f"#{figure} text",
        "x => x.map(y => [y.textContent, y.getBBox()]).map("
        "([text, box]) => [text, box.x + box.width / 2, box.y])",
    )
    labels = [label for label in labels if re.fullmatch(r"[\d,]+", label[0])]
    lowest = max(y for *_, y in labels)
    values, pixels = zip(*((numbers(t)[0], x) for t, x, y in labels if y > lowest - 3), strict=True)
    return np.poly1d(np.polyfit(values[:2], pixels[:2], 1))


def random_links(count, seed=0):
    rng = np.random.default_rng(seed)

    def spread(lo, hi):
        return round(np.exp(rng.uniform(np.log(lo), np.log(hi))))

    for _ in range(count):
        n = spread(16, 2**20)
        yield {
            "context": n,
            "position": int(rng.choice([n - 1, rng.integers(n)])),
            "window": spread(1, rng.choice([16, 16, 2**16])),
            "sinks": spread(1, 65) - 1,
            "depth": spread(1, 128),
            "stride": spread(1, 4096) * int(rng.integers(2)),
            "top": str(rng.choice(["none"] * 5 + ["full", "ssm(0.9)", "ssm(0.99)"])),
            "toy-depth": int(rng.integers(1, 10)),
            "toy-window": int(rng.integers(1, 7)),
            "toy-input": int(rng.integers(20)),
            "toy-ahead": str(rng.choice(["off", "off", "on"])),
            "rope": str(rng.choice(["on", "off"])),
            "trained": spread(16, 2**20),
            "needle": int(rng.integers(128)),
            "keys": int(rng.choice([32, 128, 512])),
            "keep": str(rng.choice(["on", "off"])),
            "streamed": 32 * int(rng.integers(1, 65)),
            "pairs": int(rng.choice([40, 160])),
            "place": int(rng.integers(1, 10)),
        }


def measurements():
    return json.loads((DOCS / "data.js").read_text(encoding="utf-8").partition(" = ")[2][:-2])
