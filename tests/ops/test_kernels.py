"""What can be known of the Triton kernels with no GPU: their results in the interpreter, and that they compile."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from shared_networks.ops import deform_kernel, window_kernel  # noqa: E402

ROOT = Path(__file__).parents[2]
ALWAYS_FP32 = {"Lse", "DLse", "Shift", "DScore", "DX"}
KERNELS = {
    "window forward": (window_kernel.forward_kernel, window_kernel.tiling(12)),
    "window query gradient": (window_kernel.query_gradient_kernel, window_kernel.tiling(12)),
    "window key gradient": (window_kernel.key_gradient_kernel, window_kernel.tiling(12)),
    "deform forward": (deform_kernel.forward_kernel, deform_kernel.tiling(48)),
    "deform gradient": (deform_kernel.gradient_kernel, deform_kernel.tiling(48)),
}


def test_kernels_match_the_plain_operators_in_the_interpreter():
    # Triton chooses between compiler and interpreter when it is first imported.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/gpu/test_operator_kernels.py"]
    settings = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout


@pytest.mark.parametrize(("architecture", "half"), [(80, "*fp16"), (90, "*bf16")])
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_compile(name, architecture, half, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel, constants = KERNELS[name]

    def type_of(argument):
        if argument in constants:
            return "constexpr"
        return "i32" if argument.islower() else "*fp32" if argument in ALWAYS_FP32 else half

    source = ASTSource(kernel, {argument: type_of(argument) for argument in kernel.arg_names}, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
