"""`xdapo dashboard` as a process, and a headless Chromium that notes what goes wrong."""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

from xdapo.monitor.dashboard.reader import RunReader
from xdapo.monitor.dashboard.server import Dashboard
from xdapo.monitor.dashboard.snapshot import snapshot

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def server_process(*folders, port=0):
    """Yields the command's process, and the address that it prints."""
    command = [sys.executable, "-c", "from xdapo.cli import main; main()", "dashboard"]
    with subprocess.Popen([*command, *folders, f"--port={port}"], stdout=subprocess.PIPE) as server:
        try:
            yield server, server.stdout.readline().decode().strip()
        finally:
            server.kill()


@contextmanager
def serving(*folders):
    """Yields the address of the same server on a thread, which starts sooner."""
    with Dashboard([RunReader(folder) for folder in folders], 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}/"
        finally:
            server.shutdown()


def saved_page(folder):
    """Writes a run's dashboard.html, and returns its address."""
    (folder / "dashboard.html").write_bytes(snapshot(RunReader(folder)))
    return (folder / "dashboard.html").as_uri()


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "install Chromium, or set CHROMIUM to a browser of its family"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, address, query="", **options):
    """Fails on a console error, a dialog, or a request to anywhere else."""
    page, faults = browser.new_page(**options), []
    page.on("console", lambda line: _is_fault(line) and faults.append(line.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(address) or faults.append(r.url))
    page.goto(address + query)
    yield page
    page.close()
    assert faults == []


def _is_fault(line):
    """A server that a test has ended is none."""
    return line.type == "error" and "net::ERR_CONNECTION_" not in line.text


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(locator)


def traces(page, selector):
    """Returns the traces of a chart, once it has been drawn."""
    plot = page.locator(selector).first
    plot.scroll_into_view_if_needed()
    expect(plot.locator(".main-svg").first).to_be_visible()
    return plot.evaluate("plot => plot.data")
