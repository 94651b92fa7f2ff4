"""docs/index.html, opened from disk in a real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from peers.tests.page.reader import DOCS, PHONE, URL

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LAPTOP = {"width": 1100, "height": 700}
DEVICES = {
    "laptop": {"viewport": LAPTOP},
    "touch laptop": {"viewport": LAPTOP, "has_touch": True},
    "phone": {"viewport": PHONE, "has_touch": True, "is_mobile": True},
}


@pytest.fixture(scope="package")
def windows():
    """One for each device. A test gets a new tab there, which is far quicker than a new window."""
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "install chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        flags = [*QUIET, "--disable-gpu"]  # an emulated GPU draws more slowly than none
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        windows = {name: browser.new_context(**device) for name, device in DEVICES.items()}
        for window in windows.values():
            window.new_page()  # a blank tab keeps it open
        yield windows


def opened(window):
    page, trouble = window.new_page(), []
    page.on("console", trouble.append)
    page.on("pageerror", trouble.append)
    page.on("request", lambda x: x.url.startswith(DOCS.as_uri()) or trouble.append(x.url))
    page.goto(URL)
    yield page
    page.close()
    assert not trouble


@pytest.fixture
def page(windows):
    yield from opened(windows["laptop"])


@pytest.fixture
def touch_laptop(windows):
    yield from opened(windows["touch laptop"])


@pytest.fixture
def phone(windows):
    yield from opened(windows["phone"])
