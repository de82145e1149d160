from contextlib import ExitStack

import pytest
from browser import chromium, opened, saved_page, serving
from made_up_runs import MadeUpRun


@pytest.fixture(scope="module")
def browser():
    with chromium() as instance:
        yield instance


@pytest.fixture
def made_up(tmp_path):
    return MadeUpRun(tmp_path / "run")


@pytest.fixture
def show(browser):
    """Returns a function that opens the live or saved page of some runs, until the test ends."""
    with ExitStack() as stack:

        def show(*runs, is_live=True, **options):
            folders = [getattr(run, "path", run) for run in runs]
            address = stack.enter_context(serving(*folders)) if is_live else saved_page(*folders)
            return stack.enter_context(opened(browser, address, **options))

        yield show
