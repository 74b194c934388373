"""A real browser, which may reach only the pages that a test gives it."""

import shutil
from contextlib import contextmanager

import pytest


@contextmanager
def browser_page():
    """Its `problems` are the errors and dialogs so far, and `requests_made` the URLs asked for."""
    sync_api = pytest.importorskip("playwright.sync_api")
    if (program := shutil.which("chromium")) is None:
        pytest.skip("the chromium program is not installed")
    no_hosts = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[no_hosts])
        page = browser.new_page()
        page.problems, page.requests_made = [], []
        page.on("pageerror", lambda error: page.problems.append(str(error)))
        page.on("console", lambda line: line.type == "error" and page.problems.append(line.text))
        page.on("dialog", lambda dialog: (page.problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: page.requests_made.append(request.url))
        yield page
        browser.close()
