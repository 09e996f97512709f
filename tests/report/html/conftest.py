import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
# Without these, Chromium calls its maker as it starts.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, BROWSERS)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser):
    """Open a report. It must ask for nothing, and cause no error."""
    surprises = []
    with browser.new_context() as context:
        context.set_default_timeout(120_000)

        def visit(path):
            page = context.new_page()
            page.on(
                "request",
                lambda sent: sent.url.startswith(("blob:", path.as_uri())) or surprises.append(sent),
            )
            page.on("pageerror", lambda error: surprises.append(error))
            page.on("dialog", lambda dialog: (surprises.append(dialog), dialog.dismiss()))
            page.goto(path.as_uri())
            page.wait_for_selector("canvas[data-columns]")
            return page

        yield visit
    assert surprises == []
