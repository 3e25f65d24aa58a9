"""A real browser, which may reach only files and the loopback address."""

import shutil
import subprocess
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
_ALLOWED_URLS = ("file:", "data:", "blob:", "http://127.0.0.1:")


def _launch(playwright, name):
    if name == "chromium":
        return playwright.chromium.launch(executable_path=shutil.which(name), args=OFFLINE)
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=shutil.which(name), firefox_user_prefs=_FIREFOX_OFFLINE
    )


@contextmanager
def browser_page(name="chromium", *, requests_may_fail=False):
    """Open a page. The test fails on a script's error, a dialog, or a request that fails or leaves this machine."""
    if not shutil.which(name) and not IN_CI:
        pytest.skip(f"no {name}")
    problems = []

    def note_failure(request):
        if "ABORTED" not in request.failure:
            problems.append(request)

    def note_outside_request(request):
        if not request.url.startswith(_ALLOWED_URLS):
            problems.append(request)

    with sync_playwright() as playwright:
        browser = _launch(playwright, name)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        for event in ("pageerror", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        if not requests_may_fail:
            page.on("requestfailed", note_failure)
        page.on("request", note_outside_request)
        yield page
        assert problems == []


def fits_a_narrow_window(page):
    page.set_viewport_size({"width": 400, "height": 800})
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@contextmanager
def viewing(*arguments):
    """Start the viewer, and give its address and its process."""
    process = psutil.Popen(command("view", *arguments, "--no-browser"), stdout=subprocess.PIPE, text=True)
    try:
        yield process.stdout.readline().strip(), process
    finally:
        process.kill()
        process.communicate()
