import pytest

from paddle_trainer.language import LANGUAGES, VARIABLE
from tests.report.browser import Page, write_report


@pytest.fixture
def open_report(chromium, tmp_path):
    """Open a run in the module's `chromium`. It must end its test with a clean console, having asked for nothing."""
    pages = []

    def open_page(run, **screen):
        pages.append(Page(chromium, write_report(run, tmp_path), **screen))
        return pages[-1]

    yield open_page
    for page in pages:
        assert page.problems() == []


@pytest.fixture(params=LANGUAGES)
def language(request, monkeypatch):
    """The language that `report` runs in, and in which `tr` gives a test the words to expect."""
    monkeypatch.setenv(VARIABLE, request.param)
    return request.param
