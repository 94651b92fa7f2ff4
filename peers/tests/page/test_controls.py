"""Controls, links, and what a screen reader hears."""

import re

import pytest

from blindband.read.text import typed_number
from peers.tests.page.reader import (
    URL,
    control,
    findings,
    random_links,
    results,
    settings,
    ticks,
    type_in,
    visit,
)

# Watches one use of a control: how far its figure moves, and which live text changes.
WATCH = """box => {
    const figure = box.closest("figure"), top = figure.getBoundingClientRect().top, heard = [];
    const observer = new MutationObserver(changes => heard.push(...changes.filter(
        x => x.target.closest("[aria-live=polite], [role=alert]")).map(x => x.target)));
    observer.observe(document.body, {subtree: true, childList: true});
    window.watched = () => {
        observer.disconnect();
        const moved = Math.abs(figure.getBoundingClientRect().top - top);
        return {moved, heard: [...new Set(heard.map(x => x.closest("figure")?.id))]};
    };
    return figure.id;
}"""


def use(page, box):
    """Change a control, from the keyboard."""
    first = box.locator("[type=range], [type=checkbox], :checked")
    kind = first.get_attribute("type")
    first.focus()
    if kind == "range":
        page.keyboard.press("Home" if first.evaluate("x => x.value > x.max / 2") else "End")
    else:
        page.keyboard.press("Space" if kind == "checkbox" else "ArrowRight")


@pytest.mark.parametrize("device", ["page", "phone"])
def test_each_control_changes_its_own_figure_quietly_and_is_kept_in_the_link(request, device):
    page = request.getfixturevalue(device)
    boxes = page.locator("[data-control]").all()
    assert {box.get_attribute("data-control") for box in boxes} == set(settings(page))
    for box in boxes:
        visit(page, "")
        box.evaluate("x => x.closest('figure').scrollIntoView()")
        before, figure, key = results(page), box.evaluate(WATCH), box.get_attribute("data-control")
        use(page, box)
        watched, after = page.evaluate("watched()"), results(page)
        assert after[figure] != before[figure], (figure, key)
        assert watched["moved"] < 1 and watched["heard"] == [figure], (figure, key)
        page.wait_for_url(re.compile(f"#{key}="))
        visit(page, page.url.partition("#")[2])
        assert results(page) == after, (figure, key)


def test_only_the_sentence_that_changed_is_replaced(page):
    page.evaluate("window.old = document.querySelector('#why figcaption span').firstChild")
    type_in(page, "why", "toy-input", "7")
    assert page.evaluate("old.isConnected") and "Input 7" in findings(page)["why"][2]


@pytest.mark.parametrize("device", ["page", "phone"])
def test_typing_moves_nothing_though_figures_above_change_height(request, device):
    page = request.getfixturevalue(device)
    field = control(page, "rope", "context", "text")
    for text in ("4096", "16", "1M"):
        field.click(click_count=3)
        top = field.bounding_box()["y"]
        for key in [*text, "Enter"]:
            page.keyboard.press(key)
            assert field.bounding_box()["y"] == pytest.approx(top, abs=1)
        assert settings(page)["context"] == typed_number(text)


def test_a_number_is_read_as_the_flags_read_it(page):
    texts = ["256k", "1M", "1.5 m", "8,193", "131 072", "131_072", " +40 ", ".5k", "007", "-3"]
    texts += ["", "1e3", "1.5", "1.0001k", "12,34", "0x10", "k", "4kb", "1__0", "Infinity"]
    for text in texts:
        try:
            expected = typed_number(text)
        except ValueError:
            expected = None
        assert page.evaluate("typedNumber", text) == expected, text


@pytest.mark.parametrize(
    ("key", "text", "used", "said"),
    [
        ("context", "256k", 2**18, ""),
        ("window", "8,193", 8193, ""),
        ("context", "4,0960", 256, "not a whole number"),
        ("depth", "1,5", 8, "“1,5” is not a whole number"),
        ("context", "1,5k", 256, "not a whole number"),
        ("position", "-2", 254, ""),
        ("context", "2M", 2**20, "16 to 1,048,576"),
        ("depth", "0", 1, "1 to 128"),
        ("position", "999", None, "0 to 255"),
        ("context", "<b>lots", 256, "“<b>lots” is not a whole number"),
    ],
)
def test_a_typed_number_is_used_exactly_or_the_page_says_why_not(page, key, text, used, said):
    type_in(page, "sizes", key, text)
    assert settings(page)[key] == used
    assert control(page, "sizes", key, "text").input_value() == f"{used or 255}"
    control(page, "sizes", key, "text").blur()
    assert control(page, "sizes", key, "text").input_value() == f"{used or 255:,}"
    assert page.is_visible("#notice") == bool(said) and said in page.inner_text("#notice")


@pytest.mark.parametrize("device", ["page", "phone"])
@pytest.mark.parametrize("arrival", ["click", "tab", "enter"])
def test_a_number_with_a_comma_can_be_lengthened_or_typed_over(request, device, arrival):
    page = request.getfixturevalue(device)
    field = control(page, "formula", "context", "text")
    for keys, expected in ((["End", "0"], 40960), (["9", "9"], 99)):
        page.evaluate("document.activeElement.blur()")
        visit(page, "context=4096")
        assert field.input_value() == "4,096"
        if arrival == "tab":
            control(page, "formula", "depth").focus()
            page.keyboard.press("Tab")
        else:
            if arrival == "enter":
                type_in(page, "formula", "context", "4k")
            field.tap() if device == "phone" else field.click()
        for key in [*keys, "Enter"]:
            page.keyboard.press(key)
        assert settings(page)["context"] == expected and not page.is_visible("#notice")


@pytest.mark.parametrize("device", ["page", "phone"])
@pytest.mark.parametrize(
    "pressed", ["#the-formula a", "#closing [value=full]", "#rope .switch input"]
)
def test_a_complaint_outlasts_the_press_that_left_its_field_and_no_more(request, device, pressed):
    page = request.getfixturevalue(device)
    control(page, "formula", "depth", "text").fill("200")
    page.tap(pressed) if device == "phone" else page.click(pressed, delay=50)
    page.wait_for_url(re.compile("depth=128"))
    page.wait_for_timeout(200)
    assert page.is_visible("#notice")
    assert "1 to 128, so 200 was read as 128" in page.inner_text("#notice")
    page.click("#why .switch input")
    assert not page.is_visible("#notice")


def test_a_link_that_is_followed_just_as_the_address_is_due_is_not_written_over(page):
    page.evaluate("""() => {
        window.setTimeout = action => { window.due = action; };
        window.clearTimeout = () => { window.due = null; };
    }""")
    type_in(page, "formula", "context", "999")
    page.evaluate("""() => new Promise(done => {
        addEventListener("hashchange", done);
        location.hash = "context=4096";
        due?.();
    })""")
    assert settings(page)["context"] == 4096


def test_a_number_that_is_typed_just_after_a_link_is_followed_is_not_wiped(page):
    field = control(page, "formula", "depth", "text")
    field.evaluate("""field => new Promise(done => {
        addEventListener("hashchange", done);
        document.querySelector("#costs a").click();
        field.focus();
        field.value = "12";
    })""")
    assert field.input_value() == "12" and field.evaluate("x => x === document.activeElement")


def test_the_first_figures_limits_are_said_to_be_its_own(page):
    type_in(page, "why", "toy-depth", "20")
    assert "In this figure, “Layers” goes from 1 to 9" in page.inner_text("#notice")


@pytest.mark.parametrize(
    ("key", "typed", "complaint"),
    [
        ("depth", "200", "“Layers” goes from 1 to 128, so 200 was read as 128."),
        ("position", "300", "of 256, “Output” goes from 0 to 255, so 300 was read as 255."),
    ],
)
def test_a_complaint_stays_true_when_a_models_button_changes_its_setting(
    page, key, typed, complaint
):
    control(page, "sizes", key, "text").fill(typed)
    page.click("#sizes [data-sets] >> nth=0")
    assert (settings(page)["depth"], settings(page)["context"]) == (32, 2**18)
    assert complaint in page.inner_text("#notice")


def test_a_picked_output_says_that_it_is_pinned_and_can_follow_again(page):
    visit(page, "context=32")
    cone, x = page.locator("#sizes svg"), ticks(page, "sizes")(20)
    for off_the_cone in ({"x": x, "y": cone.bounding_box()["height"] - 8}, {"x": 10, "y": 100}):
        cone.click(position=off_the_cone)
        assert settings(page)["position"] is None
    cone.click(position={"x": x, "y": 100})
    type_in(page, "sizes", "context", "1000")
    for figure, said in findings(page).items():
        if "utput 20" in "".join(said):
            assert "Unpin the output from 20" in page.inner_text(f"#{figure}")
    page.click("#sizes .resets button:visible")
    assert "Output 999 is blind" in findings(page)["sizes"][0]
    assert not page.locator(".resets button:visible").count()


def test_pointing_changes_only_the_highlight_and_a_click_follows_the_input(page):
    visit(page, "depth=0")
    field, at = control(page, "why", "toy-depth", "text"), {"x": ticks(page, "why")(13), "y": 200}
    field.fill("7")
    before = settings(page), page.url, page.inner_text("#notice"), results(page)
    page.hover("#why svg", position=at)
    assert "Input 13 reaches" in findings(page)["why"][2]
    page.mouse.move(5, 300)
    page.wait_for_timeout(200)  # longer than the address waits
    assert (settings(page), page.url, page.inner_text("#notice"), results(page)) == before
    assert field.input_value() == "7" and page.is_visible("#notice")
    page.click("#why svg", position=at)
    assert settings(page)["toy-input"] == 13


@pytest.mark.parametrize("device", ["page", "phone"])
def test_a_button_acts_on_its_first_press_and_keeps_a_number_that_was_being_typed(request, device):
    page = request.getfixturevalue(device)
    for figure, key in (("sizes", "position"), ("formula", "stride"), ("prices", "top")):
        visit(page, "position=100&stride=64&top=full")
        control(page, figure, "context", "text").fill("1M")
        button = page.locator(f"#{figure} [data-resets={key}]")
        button.tap() if device == "phone" else button.click(delay=50)
        assert settings(page)[key] in (None, 0, "none") and settings(page)["context"] == 2**20


def test_a_model_says_what_it_sets_outside_its_figure(page):
    page.get_by_text("Mistral 7B v0.1").click()
    assert "sinks to 0" in page.inner_text("#notice")
    assert "has no sinks" in findings(page)["sizes"][-1]


def test_a_double_click_removes_one_thing(page):
    for button in page.locator("[data-resets]").all():
        visit(page, "position=100&stride=64&top=full")
        before = settings(page)
        button.dblclick()
        after = settings(page)
        assert [x for x in before if before[x] != after[x]] == [button.get_attribute("data-resets")]


@pytest.mark.parametrize("device", ["page", "phone"])
def test_a_choice_takes_its_first_press_though_a_half_typed_number_reflows_the_page(
    request, device
):
    page = request.getfixturevalue(device)
    for figure, key, text in (("prices", "context", "16"), ("prices", "window", "300")):
        for choice in page.locator("#wall [type=radio]:not([value=none])").all():
            visit(page, "")
            control(page, figure, key, "text").fill(text)
            choice.tap() if device == "phone" else choice.click(delay=50)
            assert settings(page)["top"] == choice.input_value()
            assert settings(page)[key] == int(text)


@pytest.mark.parametrize("device", ["page", "phone"])
@pytest.mark.parametrize("block", ["start", "center", "end"])
def test_the_notice_covers_no_models_button(request, device, block):
    page = request.getfixturevalue(device)
    models = page.locator(".models")
    models.evaluate("(x, block) => x.scrollIntoView({block})", block)
    page.get_by_text("Mistral 7B v0.1").click()
    upper, lower = sorted(
        (x.bounding_box() for x in (models, page.locator("#notice"))), key=lambda box: box["y"]
    )
    assert upper["y"] + upper["height"] <= lower["y"]


def test_a_pin_that_a_shorter_context_drops_is_told_of_until_another_control_is_used(page):
    visit(page, "position=200")
    control(page, "sizes", "context").focus()
    for _ in range(8):
        page.keyboard.press("ArrowLeft")
    assert settings(page)["context"] == 128 and settings(page)["position"] is None
    assert "no longer pinned at 200" in page.inner_text("#notice")
    type_in(page, "sizes", "depth", "3")
    assert not page.is_visible("#notice")


def is_in_view(page, element):
    box = element.bounding_box()
    return box["y"] >= -1 and box["y"] + box["height"] <= page.viewport_size["height"] + 1


def test_tab_brings_a_controls_whole_figure_into_view(phone):
    seen = set()
    for _ in range(phone.locator("input, button:visible, summary, a").count()):
        phone.keyboard.press("Tab")
        if figure := phone.evaluate("document.activeElement.closest('figure')?.id"):
            assert is_in_view(phone, phone.locator(f"#{figure}")), figure
            seen.add(figure)
    assert seen == set(findings(phone))


def test_a_link_to_a_section_goes_there_and_changes_nothing(page):
    type_in(page, "sizes", "depth", "3")
    for figure in findings(page):
        visit(page, figure)
        assert is_in_view(page, page.locator(f"#{figure}")) and not page.is_visible("#notice")
        assert page.url.endswith(f"#{figure}&depth=3")
    assert settings(page)["depth"] == 3


@pytest.mark.parametrize(
    ("link", "figure", "said"),
    [
        ("sizes", "sizes", ""),
        ("stride=64&top=full", "closing", "sets the stride to 64 and the added layer to full."),
        ("context=4096&position=9", "sizes", "sets the context to 4,096 and the output to 9."),
        ("context=8192&depth=12&top=ssm(0.9)", "closing", "the added layer to SSM, 0.9."),
        ("context=8192&window=9&sinks=2&stride=8", "closing", "the stride to 8."),
        ("toy-depth=2&toy-window=2&keys=32", "loss", "the keys kept to 32."),
        ("toy-depth=2&toy-window=2&context=4096", "formula", "the context to 4,096."),
        ("toy-depth=2", "why", "layers to 2."),
        ("keys=32", "loss", "sets the keys kept to 32."),
    ],
)
def test_a_shared_link_says_what_it_sets_and_opens_at_that_figure(phone, link, figure, said):
    phone.goto("about:blank")
    phone.goto(f"{URL}#{link}")
    assert is_in_view(phone, phone.locator(f"#{figure} svg"))
    assert phone.is_visible("#notice") == bool(said) and said in phone.inner_text("#notice")


def test_a_reload_keeps_the_settings_and_the_place_and_announces_no_link(page):
    type_in(page, "rope", "context", "4096")
    page.wait_for_url(re.compile("context="))
    page.reload()
    assert settings(page)["context"] == 4096 and not page.is_visible("#notice")
    page.wait_for_function("document.getElementById('prices').getBoundingClientRect().bottom < 0")


def test_every_heading_links_to_itself(page):
    links = page.eval_on_selector_all("h2, h3", "x => x.map(y => y.querySelector('a').href)")
    assert len(set(links)) == len(links) > 10
    for k, link in enumerate(links):
        page.goto("about:blank")
        page.goto(link)
        assert is_in_view(page, page.locator("h2, h3").nth(k)) and not page.is_visible("#notice")


@pytest.mark.parametrize("is_entered", [True, False])
def test_a_headings_link_holds_its_section_and_the_settings(page, is_entered):
    field, heading = control(page, "formula", "depth", "text"), page.locator("#costs")
    field.fill("12")
    if is_entered:
        field.press("Enter")
    heading.locator("a").click()
    page.wait_for_url(f"{URL}#costs&depth=12")
    assert heading.locator("a").evaluate("x => x.href") == page.url
    assert is_in_view(page, heading) and not page.is_visible("#notice")
    page.goto("about:blank")
    page.goto(f"{URL}#costs&depth=12")
    notice = page.locator("#notice").bounding_box()
    assert heading.bounding_box()["y"] == pytest.approx(notice["height"], abs=2)
    assert settings(page)["depth"] == 12 and "the layers to 12" in page.inner_text("#notice")


def test_a_section_stays_in_the_address_as_settings_change_and_a_reload_keeps_the_place(page):
    page.click("#costs a")
    for depth, fragment in (("12", "costs&depth=12"), ("8", "costs"), ("9", "costs&depth=9")):
        type_in(page, "formula", "depth", depth)
        page.wait_for_url(f"{URL}#{fragment}")
    page.reload()
    page.wait_for_timeout(200)
    assert is_in_view(page, control(page, "formula", "depth", "text"))
    visit(page, "depth=3")
    type_in(page, "formula", "depth", "4")
    page.wait_for_url(f"{URL}#depth=4")


@pytest.mark.parametrize("link", ["costs", "costs&depth=12"])
def test_tab_goes_on_from_the_section_that_a_link_names(page, link):
    page.goto("about:blank")
    page.goto(f"{URL}#{link}")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.closest('h3')?.id") == "costs"


@pytest.mark.parametrize(
    ("link", "part"),
    [
        ("position=300&context=abc", "context=abc"),
        ("position=300&context=5", "context=5"),
        ("position=300&context=200", "position=300"),
        ("needle&needle=999", "needle=999"),
    ],
)
def test_a_spoiled_link_is_blamed_on_the_part_that_is_wrong(page, link, part):
    visit(page, link)
    assert f"“{part}”" in page.inner_text("#notice")


def test_a_shared_view_of_a_model_opens_at_a_figure_that_names_it(phone):
    for button in phone.locator(".models button:not(:last-child)").all():
        phone.goto(URL)
        button.click()
        name = button.inner_text().partition(",")[0]
        phone.wait_for_url(re.compile("window="))
        link = phone.url
        phone.goto("about:blank")
        phone.goto(link)
        assert (
            is_in_view(phone, phone.locator("#sizes svg")) and name in findings(phone)["sizes"][-1]
        )


def test_a_link_opens_at_a_figure_that_is_blind_to_what_its_stack_is(page):
    top = "x => x.find(y => y.getBoundingClientRect().top >= 0).id"
    for link in random_links(20):
        visit(page, {key: link[key] for key in ("context", "window", "depth", "stride", "top")})
        said = findings(page)
        assert said[page.eval_on_selector_all("figure", top)][0] == said["closing"][0], link


RELEASED = {"context": 256, "window": 8, "sinks": 4, "depth": 8, "stride": 0, "top": "none"}
RELEASED |= {"trained": 128, "streamed": 2048, "keep": "on", "keys": 512, "needle": 30}
RELEASED |= {"place": 5, "pairs": 160}


def test_released_links_keep_their_settings_and_their_defaults(page):
    least = "context=16&window=1&sinks=0&depth=1&position=0&trained=16&streamed=64&needle=0&place=1"
    most = "context=1048576&window=4096&sinks=64&depth=128&stride=4096&trained=1048576&needle=127"
    links = [dict(pair.split("=") for pair in text.split("&")) for text in (least, most)]
    links += [{key: x[key] for key in list(RELEASED)[::2]} for x in random_links(5)]
    links += [{key: x[key] for key in list(RELEASED)[1::2]} for x in random_links(5)]
    for link in [{}, *links]:
        visit(page, link)
        found = settings(page)
        assert all(str(found[key]) == str(x) for key, x in (RELEASED | link).items()), link
        assert not re.search("defaults|undefined", page.inner_text("#notice"))


def test_a_spoiled_link_gives_the_defaults_and_a_message_in_view_that_stays_text(page):
    before = results(page)
    page.locator("#rope").scroll_into_view_if_needed()
    spoiled = ["depth=0", "context=1e3", "window=", "top=gru", "position=256", "depth=2&depth=3"]
    spoiled += [
        "%zz",
        "__proto__=1",
        "streamed=100",
        "top=toString",
        "sinks=",
        "context=x&position=3",
    ]
    for fragment in [*spoiled, "depth=3&sinks=<img src=x onerror=console.error(1)>"]:
        visit(page, fragment)
        assert results(page) == before and "defaults" in page.inner_text("#notice"), fragment
        assert page.evaluate("scrollY") > 0 and page.locator("#notice").bounding_box()["y"] == 0
        assert not page.locator("#notice p *").count()
    page.click("#notice button")
    assert not page.is_visible("#notice")
