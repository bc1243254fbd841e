import shutil
from contextlib import contextmanager

MARKUP = '<img src=x onerror="alert(1)">'


@contextmanager
def opened(path, **screen):
    """The page in Chromium. It may ask for nothing else, and may raise no error or dialog."""
    from playwright.sync_api import sync_playwright

    address, events = path.as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True, **screen).new_page()
        page.set_default_timeout(240_000)  # in milliseconds; the other worker may be compiling
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda request: events.append(request.url))
        page.goto(address)
        page.wait_for_function("!document.querySelector('.chart:not(.js-plotly-plot)')")
        yield page
    assert {event for event in events if not str(event).startswith("data:")} == {address}
