"""The page fits its screen, can be read, and opens in a second browser."""

import os
import re
import shutil
import subprocess

import pytest

from peers.tests.page.reader import DOCS, PHONE, URL, random_links, visit

TOUCHING = """() => [...document.querySelectorAll("svg")].flatMap(svg => {
    const texts = [...svg.querySelectorAll("text")].map(x => [x.textContent, x.getBBox()]);
    const overlap = (a, b, at, size) =>
        Math.min(a[at] + a[size], b[at] + b[size]) - Math.max(a[at], b[at]);
    const touch = (a, b) => overlap(a, b, "x", "width") > 0 && overlap(a, b, "y", "height") > 4;
    return texts.flatMap(([one, a], k) => texts.slice(0, k).filter(([, b]) => touch(a, b)).map(
        ([other]) => [svg.closest("figure").id, one, other]));
})"""


@pytest.mark.parametrize("device", ["page", "phone"])
def test_the_first_figure_is_on_the_first_screen_and_every_figure_fits_one(request, device):
    page = request.getfixturevalue(device)
    screen, first = page.viewport_size, page.locator("#why").bounding_box()
    assert first["y"] + first["height"] <= screen["height"]
    assert "by w \N{MINUS SIGN} 1" in page.inner_text("main > p")
    for link in [{}, {"context": 2**20, "top": "full", "stride": 3}, *random_links(25)]:
        visit(page, link)
        heights = page.eval_on_selector_all("figure", "x => x.map(y => y.offsetHeight)")
        assert max(heights) <= screen["height"], link
        assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"], link
        assert page.evaluate(TOUCHING) == [], link


def test_numbers_are_written_one_way(page):
    for link in random_links(15, seed=5):
        visit(page, link)
        assert not re.search("NaN|Infinity|undefined|null", page.inner_html("main")), link
        texts = page.locator("figure text, figcaption, td, th").all_text_contents()
        for number in re.findall(r"(?<![\w.])-?\d(?:[\d.,]|e[-+]?)*(?<![.,])", " ".join(texts)):
            assert re.fullmatch(r"\d{1,3}(,\d{3})*(\.\d{1,6})?|\d\.\d\de[-+]\d\d+", number), link


def test_a_weight_is_never_broken_across_two_lines(phone):
    lines = "x => x.map(y => y.getClientRects().length)"
    for link in random_links(15, seed=6):
        visit(phone, link)
        weights = re.findall(r"e-\d+", phone.inner_text("#decay figcaption"))
        assert phone.eval_on_selector_all("#decay data", lines) == [1] * len(weights)


def test_it_follows_the_windows_width_and_dark_mode(page):
    colour = "x => getComputedStyle(x).fill"
    light = page.eval_on_selector("#why .token", colour)
    page.emulate_media(color_scheme="dark")
    assert page.eval_on_selector("#why .token", colour) != light
    page.set_viewport_size(PHONE)
    page.wait_for_function("document.querySelector('#why svg').getBBox().width <= 380")


def test_the_projects_files_are_named_and_not_linked(page):
    links = page.eval_on_selector_all("a", "x => x.map(y => y.getAttribute('href'))")
    assert all(link.startswith(("https://", "#")) for link in links)
    files = page.locator(".file").all_inner_texts()
    assert files and all((DOCS.parent / file).is_file() for file in files)


def test_no_text_is_cut_off_on_the_narrowest_phone(phone):
    phone.set_viewport_size({"width": 320, "height": 640})
    outside = """x => x.filter(y => y.getBBox().x < -1
        || y.getBBox().x + y.getBBox().width > y.ownerSVGElement.clientWidth + 1
    ).map(y => y.textContent)"""
    for link in [{}, {"context": 2**20, "top": "full", "stride": 3}, *random_links(15, seed=7)]:
        visit(phone, link)
        assert phone.eval_on_selector_all("svg text", outside) == [], link
        assert phone.evaluate("document.documentElement.scrollWidth") <= 320, link


def test_sliders_side_by_side_line_up_on_the_narrowest_phone_and_numbers_are_whole(phone):
    phone.set_viewport_size({"width": 320, "height": 640})
    visit(phone, {"context": 2**20, "trained": 2**20, "window": 2**20, "depth": 128})
    rows = {}
    for box in phone.locator(".number").all():
        slider = box.locator("[type=range]").bounding_box()
        rows.setdefault(round(box.bounding_box()["y"]), set()).add(round(slider["y"]))
        assert box.locator("[type=text]").evaluate("x => x.scrollWidth <= x.clientWidth")
    assert all(len(levels) == 1 for levels in rows.values())
    assert phone.locator("#decay [data-control=depth] label").bounding_box()["height"] < 30


def test_the_rope_charts_solid_line_has_its_own_name_beside_it(phone):
    for link in ["", "rope=on", "rope=on&trained=250", "rope=on&context=128k", "trained=4096"]:
        visit(phone, link)
        name = "with scaling" if "rope=on" in link else "without scaling"
        label = phone.locator("#rope text.ink").get_by_text(name, exact=True).bounding_box()
        assert abs(label["y"] - phone.locator("#rope .angle").bounding_box()["y"]) < 45, link
        assert "training" not in phone.text_content("#rope svg")
        assert "reached in training" in phone.inner_text("#rope .key")


def test_firefox_draws_the_first_figure_and_the_last(tmp_path):
    from matplotlib.image import imread

    path = os.environ.get("FIREFOX") or shutil.which("firefox-esr")
    assert path, "install firefox-esr, or set FIREFOX to its path"
    picture = tmp_path / "page.png"
    flags = ["--headless", "--offline", "--profile", tmp_path, "--window-size=1100"]
    subprocess.run(
        [path, *flags, "--screenshot", picture, URL],
        env=os.environ | {"HOME": str(tmp_path)},
        capture_output=True,
        check=True,
        timeout=120,
    )
    pixels = (255 * imread(picture)[..., :3]).round()
    sinks, band = ((pixels == colour).all(axis=2) for colour in ([168, 93, 0], [196, 193, 185]))
    assert sinks[:700].sum() > 500  # dots, which are far more than the word "sinks"
    strips = (band.sum(axis=1) > 400).nonzero()[0]
    assert strips[-1] > 0.85 * len(pixels)  # RoPE's strip, which is drawn last of all
