"""Opens a page in the system's Chromium, and records its errors and requests."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Page, Route, expect, sync_playwright

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 375, "height": 740}
_LOCAL_HOSTS = (None, "127.0.0.1", "localhost")


@dataclass
class PageVisit:
    page: Page
    errors: list[str] = field(default_factory=list)  # From the console, and uncaught exceptions.
    requests: list[str] = field(default_factory=list)
    external_requests: list[str] = field(default_factory=list)  # Blocked, never sent.

    def has_horizontal_overflow(self) -> bool:
        """Return whether the page as a whole scrolls sideways."""
        return self.page.evaluate("document.documentElement.scrollWidth > window.innerWidth")


@contextmanager
def open_page(
    target: str | Path, viewport: dict[str, int] = DESKTOP, **options
) -> Iterator[PageVisit]:
    """Visit a file or a local URL. `options` go to Playwright's `new_page`."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH: install it, as with `apt-get install chromium`")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        try:
            visit = PageVisit(browser.new_page(viewport=viewport, **options))
            _record_events(visit)
            visit.page.goto(target.resolve().as_uri() if isinstance(target, Path) else target)
            yield visit
        finally:
            browser.close()


def assert_section_links_work(page: Page) -> None:
    """Click each link of the page's <nav>, and check that its section's heading comes into view."""
    links = page.locator("nav a").all()
    assert len(links) >= 4
    for link in links:
        link.click()
        expect(page.locator(f"{link.get_attribute('href')} h2")).to_be_in_viewport()


def _record_events(visit: PageVisit) -> None:
    def block_request(route: Route) -> None:
        visit.external_requests.append(route.request.url)
        route.abort()

    page = visit.page
    page.route(lambda url: urlsplit(url).hostname not in _LOCAL_HOSTS, block_request)
    page.on("request", lambda request: visit.requests.append(request.url))
    # The stack trace identifies the script.
    page.on("pageerror", lambda error: visit.errors.append(f"{error}\n{error.stack}"))
    page.on("console", lambda line: line.type == "error" and visit.errors.append(line.text))
