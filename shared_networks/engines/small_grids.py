"""A guard for bf16 training on the CPU.

Where a grid is shorter than the kernel, oneDNN's bf16 weight gradient can hold uninitialised memory (seen with PyTorch
2.14 on AVX-512 bf16, at a depth of 2 under a 3³ kernel). Such grids are cheap, so they stay in fp32.
"""

import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def keep_small_grids_exact(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d) and max(module.kernel_size) > 1:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(conv: nn.Conv3d | nn.ConvTranspose3d, x: Tensor, *rest: Any, **named: Any) -> Tensor:
    if all(map(operator.ge, x.shape[2:], conv.kernel_size)):
        return type(conv).forward(conv, x, *rest, **named)  # type: ignore[arg-type]
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.float(), *rest, **named)  # type: ignore[arg-type]
