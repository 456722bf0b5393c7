"""Chromium, driven by Playwright. A script error, a CSP violation or a request that would leave
loopback fails the test.

Tests import this as well as loading it as a plugin, hence PYTEST_DONT_REWRITE.
"""

from urllib.parse import urlsplit

import pytest
from console_api import TOKENS
from harness import PREFIX, program
from playwright.sync_api import expect, sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 375, "height": 720}
REPORT_VIOLATIONS = """addEventListener("securitypolicyviolation",
    (event) => reportError(new Error(`CSP: ${event.violatedDirective} ${event.blockedURI}`)))"""
SERIOUS_FINDINGS = """async () =>
    (await axe.run({ resultTypes: ["violations"], preload: false })).violations
    .filter((finding) => ["serious", "critical"].includes(finding.impact))
    .flatMap((finding) => finding.nodes.map((node) => `${finding.id}: ${node.html}`))"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=10_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport=WIDE) as context:
        context.set_default_timeout(10_000)
        context.add_init_script(REPORT_VIOLATIONS)
        page, errors, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield page
    assert not errors, errors
    assert hosts <= {"127.0.0.1", None}, hosts


def sign_in(page, console, operator="lead", path="/"):
    page.goto(console.url + path)
    page.get_by_label("Operator token").fill(TOKENS[operator])
    page.get_by_role("button", name="Sign in").click()
    page.locator("main .heading").wait_for()


def visit(page, console, path):
    page.goto(console.url + path)
    page.locator("main .heading").wait_for()


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def audit(page):
    """No serious axe finding and no sideways scrolling: wide and light, then narrow and dark."""
    if not page.evaluate("'axe' in window"):
        page.evaluate((PREFIX / "node_modules/axe-core/axe.min.js").read_text())
    for viewport, scheme in [(NARROW, "dark"), (WIDE, "light")]:
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=scheme)
        findings = page.evaluate(SERIOUS_FINDINGS)
        assert not findings, (page.url, scheme, findings)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
