"""What a finger or a mouse does to the sliders and the charts."""

import numpy as np
import pytest

from peers.tests.page.reader import control, settings, ticks, visit

THUMB = 28  # pixels across
WOBBLE = 5  # pixels that a finger moves before a drag begins
ALONG = np.linspace(0, 1, 11)[:, None]
# A finger's path, as pixels across and down from where it lands.
SCROLLS = {
    "upright": ALONG * (0, -150),
    "there and back": np.sin(np.pi * ALONG) * (0, -120) + ALONG * (45, 0),
    "setting off sideways": ALONG**0.3 * (50, 0) + ALONG**3 * (0, -150),
}


def touch(phone, *fingers):
    """Move each finger along its path of points in the window. A shorter path starts later."""
    session, down = phone.context.new_cdp_session(phone), 0
    for left in range(len(fingers[0]), 0, -1):
        points = [path[-left] for path in fingers if len(path) >= left]
        touches = [{"x": x, "y": y, "id": k} for k, (x, y) in enumerate(points)]
        kind, down = "touchStart" if len(points) > down else "touchMove", len(points)
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touches})
    phone.wait_for_timeout(100)  # the finger rests, so that the page does not fling
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def point_in(target, share):
    """Bring it to the window's middle, and give the point that far across it."""
    target.evaluate("x => x.scrollIntoView({block: 'center'})")
    box = target.bounding_box()
    return np.array([box["x"] + share * box["width"], box["y"] + box["height"] / 2])


def thumb_of(slider):
    share = slider.evaluate("x => x.value / x.max")
    return point_in(slider, share) + np.array([THUMB * (0.5 - share), 0])


@pytest.mark.parametrize("path", SCROLLS)
def test_a_scroll_that_starts_on_a_chart_or_a_track_sets_nothing(phone, path):
    before = settings(phone)
    for target in phone.locator("svg.picks, #formula [type=range]").all():
        touch(phone, point_in(target, 0.65) + SCROLLS[path])
        assert settings(phone) == before


def test_a_pinch_sets_nothing(phone):
    before = settings(phone)
    for chart in phone.locator("svg.picks").all():
        middle, apart = point_in(chart, 0.5), (100 - 70 * ALONG) * (1, 0)
        touch(phone, middle - apart, (middle + apart)[7:])
        assert settings(phone) == before


@pytest.mark.parametrize("first", ["thumb", "cone"])
def test_a_pinch_with_one_finger_on_a_thumb_zooms_and_sets_nothing(phone, first):
    phone.get_by_text("Mistral 7B v0.1").tap()
    before, thumb = settings(phone), thumb_of(control(phone, "sizes", "window"))
    paths = {"thumb": thumb + ALONG * (-60, -30), "cone": thumb + (60, 90) + ALONG * (50, 80)}
    early = paths.pop(first)
    touch(phone, early, *(late[2:] for late in paths.values()))
    assert settings(phone) == before and phone.evaluate("visualViewport.scale") > 1.3


def test_on_a_touch_laptop_a_track_takes_a_mouses_click_and_still_no_scrolling_finger(touch_laptop):
    slider = control(touch_laptop, "formula", "depth")
    assert touch_laptop.evaluate("matchMedia('(any-pointer: coarse)').matches")
    touch_laptop.mouse.click(*point_in(slider, 0.99))
    assert settings(touch_laptop)["depth"] == 128
    touch(touch_laptop, point_in(slider, 0.3) + SCROLLS["setting off sideways"])
    assert settings(touch_laptop)["depth"] == 128


def test_the_layers_slider_stops_at_every_depth_to_12_and_a_finger_can_tell_them_apart(phone):
    slider, depths = control(phone, "formula", "depth"), []
    slider.focus()
    for key in ["Home", *["ArrowRight"] * 11, "End"]:
        phone.keyboard.press(key)
        depths.append(settings(phone)["depth"])
    assert depths == [*range(1, 13), 128]
    assert (slider.bounding_box()["width"] - THUMB) / int(slider.get_attribute("max")) > 3.5


@pytest.mark.parametrize(("link", "depth"), [("", 36), ("window=5&context=400", 99)])
def test_the_layers_slider_stops_at_the_depth_that_closes_the_band(phone, link, depth):
    visit(phone, link)
    control(phone, "sizes", "depth").focus()
    while settings(phone)["depth"] < depth:
        phone.keyboard.press("ArrowRight")
    assert settings(phone)["depth"] == depth


@pytest.mark.parametrize("second", ["moving", "still"])
def test_a_second_finger_ends_a_drag_and_restores_every_setting(phone, second):
    visit(phone, "position=200")
    before, thumb = settings(phone), thumb_of(control(phone, "sizes", "context"))
    drag = thumb + np.linspace(0, 1, 21)[:, None] ** 0.3 * (-30, 0)
    other = thumb + (150, 200) + ALONG * ((40, 40) if second == "moving" else (0, 0))
    touch(phone, drag, other[-3:] if second == "still" else other)
    assert settings(phone) == before and not phone.is_visible("#notice")
    visit(phone, "position=200")
    touch(phone, thumb_of(control(phone, "sizes", "context")) + ALONG * (-30, 0))
    assert settings(phone)["position"] is None  # as that drag alone does


@pytest.mark.parametrize("sideways", [12, 20, 50])
def test_a_scroll_that_sets_off_sideways_from_a_thumb_scrolls_and_sets_nothing(phone, sideways):
    before, thumb = settings(phone), thumb_of(control(phone, "sizes", "depth"))
    scrolled = phone.evaluate("scrollY")
    touch(phone, thumb + np.vstack([ALONG * (sideways, 0), (sideways, 0) + ALONG * (0, -150)]))
    assert settings(phone) == before and phone.evaluate("scrollY") > scrolled + 50


def test_a_finger_drags_the_needles_dot(phone):
    x = ticks(phone, "needle")
    touch(
        phone,
        point_in(phone.locator("#needle .handle"), 0.5) + ALONG * (x(110) - x(30) + WOBBLE, 0),
    )
    assert settings(phone)["needle"] == pytest.approx(110, abs=1)


def test_a_tap_on_a_number_selects_it_so_that_typing_replaces_it(phone):
    control(phone, "formula", "context", "text").tap()
    phone.keyboard.type("4k\n")
    assert settings(phone)["context"] == 4096
    phone.wait_for_timeout(600)  # so that it is no double tap
    control(phone, "formula", "context", "text").tap()  # it still has the focus
    phone.keyboard.type("512\n")
    assert settings(phone)["context"] == 512


@pytest.mark.parametrize(("across", "depth"), [(WOBBLE + 4, 9), (-WOBBLE - 4, 7)])
def test_a_drag_sets_off_from_the_thumb_so_the_next_stop_comes_first(phone, across, depth):
    slider = control(phone, "formula", "depth")
    touch(phone, thumb_of(slider) + ALONG * (across, 0))
    assert settings(phone)["depth"] == depth


@pytest.mark.parametrize("key", ["depth", "needle"])
def test_a_drag_applies_a_number_that_was_being_typed(phone, key):
    before, field = settings(phone), control(phone, "formula", "window", "text")
    field.tap()
    phone.keyboard.type("20")
    if key == "needle":
        start = point_in(phone.locator("#needle .handle"), 0.5)
    else:
        start = thumb_of(control(phone, "formula", key))
    touch(phone, start + ALONG * (30, 0))
    assert settings(phone)["window"] == 20 and settings(phone)[key] > before[key]


@pytest.mark.parametrize("target", ["#needle svg", "#formula [data-control=sinks] [type=range]"])
def test_a_swipe_that_sets_off_sideways_away_from_a_thumb_scrolls(phone, target):
    before, start = settings(phone), point_in(phone.locator(target), 0.9)
    scrolled = phone.evaluate("scrollY")
    touch(phone, start + np.vstack([ALONG * (-120, 0), (-120, 0) + ALONG * (0, -110)]))
    assert settings(phone) == before and phone.evaluate("scrollY") > scrolled + 50


def test_a_tap_or_a_scroll_on_a_thumb_leaves_it_and_a_short_drag_moves_it(phone):
    slider = control(phone, "formula", "depth")
    assert slider.bounding_box()["height"] >= THUMB
    for off_centre in (-10, 0, 10):
        phone.touchscreen.tap(*thumb_of(slider) + np.array([off_centre, 0]))
        assert settings(phone)["depth"] == 8
    start, scrolled = thumb_of(slider) + np.array([8, 0]), phone.evaluate("scrollY")
    touch(phone, start + SCROLLS["upright"])
    assert settings(phone)["depth"] == 8 and phone.evaluate("scrollY") > scrolled + 50

    touch(phone, thumb_of(slider) + ALONG * (25, 0))
    assert settings(phone)["depth"] > 12
    touch(phone, thumb_of(slider) + ALONG * (-36, 0))
    assert settings(phone)["depth"] < 8


def test_a_tap_on_a_chart_picks(phone):
    phone.tap("#needle svg", position={"x": ticks(phone, "needle")(110), "y": 100})
    assert settings(phone)["needle"] == pytest.approx(110, abs=1)


def test_a_mouse_drags_the_needle(page):
    page.hover("#needle svg", position={"x": ticks(page, "needle")(30), "y": 27})
    page.mouse.down()
    box = page.locator("#needle svg").bounding_box()
    page.mouse.move(box["x"] + ticks(page, "needle")(110), box["y"] + 60, steps=3)
    assert settings(page)["needle"] == 110
    page.mouse.up()
    page.mouse.move(box["x"] + 100, box["y"] + 60)
    assert settings(page)["needle"] == 110
