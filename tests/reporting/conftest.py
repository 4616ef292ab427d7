import os
import shutil

import pytest

from tests.reporting.browser import Browser


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if (program := shutil.which("chromium")) is None:
        if os.environ.get("TRUETUNE_REQUIRE_BROWSER"):
            pytest.fail("TRUETUNE_REQUIRE_BROWSER is set, and chromium is not on PATH.")
        pytest.skip("chromium is not on PATH")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()
