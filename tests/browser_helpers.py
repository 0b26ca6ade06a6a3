"""Opens a report in headless Chromium."""

import shutil

import pytest

PHONE_WIDTH = 390


def read_page_text(path):
    """Return the page's text, after asserting that it fetches nothing, logs nothing and fits a phone."""
    sync_api = pytest.importorskip("playwright.sync_api")
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("Chromium is not installed")
    with sync_api.sync_playwright() as driver, driver.chromium.launch(executable_path=executable) as browser:
        page = browser.new_page(viewport={"width": PHONE_WIDTH, "height": 800})
        events = []
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        for event_name in ("console", "pageerror", "dialog"):
            page.on(event_name, lambda event: events.append(str(event)))
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
        return page.inner_text("body")
