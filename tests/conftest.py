import ctypes
import os
import platform
from pathlib import Path

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    """No test's numbers depend on which tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def poisoned_heap():
    """glibc fills new blocks with huge numbers, so that a read of uninitialised memory shows every time."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    m_perturb = -6
    ctypes.CDLL(None).mallopt(m_perturb, 0x80)  # new blocks hold its complement, 0x7f
    yield
    ctypes.CDLL(None).mallopt(m_perturb, int(os.environ.get("MALLOC_PERTURB_", "0")))


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `data/` (real scans) and `reference/` (outputs of the authors' networks)."""
    folder = os.environ.get("LEANSEG_TEST_FILES")
    if not folder:
        pytest.skip("LEANSEG_TEST_FILES does not name a folder of real scans and reference outputs")
    return Path(folder).resolve()
