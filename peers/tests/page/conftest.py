"""docs/index.html, opened from disk in a real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from peers.tests.page.reader import DOCS, PHONE, URL

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="package")
def browser():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert path, "install chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


def opened(browser, **device):
    page, trouble = browser.new_page(**device), []
    page.on("console", trouble.append)
    page.on("pageerror", trouble.append)
    page.on("request", lambda x: x.url.startswith(DOCS.as_uri()) or trouble.append(x.url))
    page.goto(URL)
    yield page
    page.close()
    assert not trouble


@pytest.fixture
def page(browser):
    yield from opened(browser, viewport={"width": 1100, "height": 700})


@pytest.fixture
def touch_laptop(browser):
    yield from opened(browser, viewport={"width": 1100, "height": 700}, has_touch=True)


@pytest.fixture
def phone(browser):
    yield from opened(browser, viewport=PHONE, has_touch=True, is_mobile=True)
