"""`xdapo dashboard` as a process, and a headless Chromium that notes what goes wrong."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def serving(*folders):
    command = [sys.executable, "-c", "from xdapo.cli import main; main()", "dashboard"]
    with subprocess.Popen([*command, *folders, "--port=0"], stdout=subprocess.PIPE) as server:
        try:
            yield server.stdout.readline().decode().strip()
        finally:
            server.terminate()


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
def opened(browser, address, **options):
    """Fails on a console error, a dialog, or a request to anywhere else."""
    page, faults = browser.new_page(**options), []
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(address) or faults.append(r.url))
    page.goto(address)
    yield page
    page.close()
    assert faults == []
