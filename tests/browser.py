"""A real browser, which may reach only files and the loopback address."""

import shutil
from contextlib import contextmanager

import psutil
import pytest
from playwright.sync_api import sync_playwright

from tests.support import IN_CI, command

HOSTILE = "<img src=x onerror=alert(1)>"
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_OFFLINE = {"network.dns.disabled": True, "network.proxy.type": 0, "toolkit.telemetry.enabled": False}
BROWSERS = ("chromium", pytest.param("firefox-esr", marks=pytest.mark.slow))
_OWN = ("file:", "data:", "blob:", "http://127.0.0.1:")


def _launch(playwright, name):
    if name == "chromium":
        return playwright.chromium.launch(executable_path=shutil.which(name), args=OFFLINE)
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=shutil.which(name), firefox_user_prefs=_FIREFOX_OFFLINE
    )


@contextmanager
def browser_page(name="chromium", *, requests_may_fail=False):
    if not shutil.which(name) and not IN_CI:
        pytest.skip(f"no {name}")
    with sync_playwright() as playwright:
        browser = _launch(playwright, name)
        page, problems = browser.new_page(viewport={"width": 1400, "height": 900}), []
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: problems.append(what))
        if not requests_may_fail:
            page.on("requestfailed", lambda request: "ABORTED" in request.failure or problems.append(request))
        page.on("request", lambda request: request.url.startswith(_OWN) or problems.append(request))
        yield page
        assert problems == []


def fits_a_narrow_window(page):
    page.set_viewport_size({"width": 400, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@contextmanager
def viewing(*arguments):
    process = psutil.Popen(command("view", *arguments, "--no-browser"), stdout=-1, text=True)
    try:
        yield process.stdout.readline().strip(), process
    finally:
        process.kill()
        process.communicate()
