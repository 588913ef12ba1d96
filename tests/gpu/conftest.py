import os

import pytest
import torch


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device("cuda")


@pytest.fixture
def kernel_device(request):
    """Where Triton kernels can run: a GPU, or the CPU in Triton's interpreter."""
    return torch.device("cpu") if os.environ.get("TRITON_INTERPRET") == "1" else request.getfixturevalue("gpu")
