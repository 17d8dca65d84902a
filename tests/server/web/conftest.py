"""One browser for each file of tests."""

import pytest

from tests.support.browser import chromium
from tests.support.programs import require_programs


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    require_programs("chromium", "chromedriver")
    with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser
