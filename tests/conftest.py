import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `data/` (real scans) and `reference/` (outputs of the authors' networks)."""
    folder = os.environ.get("LEANSEG_TEST_FILES")
    if not folder:
        pytest.skip("LEANSEG_TEST_FILES does not name a folder of real scans and reference outputs")
    return Path(folder).resolve()
