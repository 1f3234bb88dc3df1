import shutil
from pathlib import Path

import pytest

import lowcast


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield (chromium := driver.chromium.launch(executable_path=program, args=["--disable-quic"]))
        chromium.close()


@pytest.fixture
def opened(browser):
    """Opens a result's report. The test fails if the page logs, throws, opens a dialog or asks for anything."""
    events, tabs = [], []

    def open_report(result, **options):
        path = result if isinstance(result, Path) else Path(f"report{len(tabs)}.html")
        if path is not result:
            lowcast.write_report(result, path)
        address = path.absolute().as_uri()
        tabs.append(tab := browser.new_page(**options))
        for kind in ("console", "pageerror"):
            tab.on(kind, lambda event: events.append(str(event)))
        tab.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda request: request.url == address or events.append(request.url))
        tab.goto(address)
        return tab

    open_report.events = events
    yield open_report
    for tab in tabs:
        tab.close()
    assert events == []
