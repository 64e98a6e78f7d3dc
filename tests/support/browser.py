"""The system's Chromium, kept off every network but this machine's loopback."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 120_000  # An upload waits for a compiler, on a machine that may be busy.


@contextmanager
def chromium():
    program = shutil.which("chromium")
    assert program, "the page's tests need `chromium` on the path"
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def tab(browser):
    """A page in a fresh profile. A script error or a breach of its policy fails the test."""
    with browser.new_context(locale="en-US", timezone_id="UTC") as context:
        context.set_default_timeout(PATIENCE_MS)
        page, errors, messages = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: messages.append(message.text))
        yield page
        assert not errors + [text for text in messages if "Content Security Policy" in text]
