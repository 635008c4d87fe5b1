"""Fixtures that write a report's page, and open it in a real browser."""

import shutil

import onnx
import pytest

import glassrt
from tests.support.command_line import glassrt_command

BROWSERS = ("chromium", "chromium-browser", "google-chrome")
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture
def write(tmp_path):
    """Runs the command on a model or an engine, and returns the page's path."""

    def run(subject, *flags, name="model.onnx"):
        file, page = tmp_path / name, tmp_path / "report.html"
        subject.save(file) if isinstance(subject, glassrt.Engine) else onnx.save(subject, file)
        outcome = glassrt_command("inspect", file, "--html", page, *flags)
        assert outcome.status == 0, outcome.err
        return page

    return run


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, BROWSERS)), None)
    if path is None:
        pytest.skip("there is no browser; install chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise no error and ask for nothing but itself."""
    tab = browser.new_page(viewport={"width": 1400, "height": 860}, offline=True)
    problems, requests = [], set()
    tab.on("pageerror", problems.append)
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("request", lambda request: requests.add(request.url.partition("#")[0]))

    def open_page(path, fragment=""):
        tab.goto(path.as_uri() + fragment)
        return tab

    yield open_page
    tab.close()
    assert problems == []
    assert len(requests) == 1
