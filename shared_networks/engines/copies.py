"""Views of a network that an engine may alter without touching the original."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def inference_copy(network: nn.Module, device: torch.device) -> nn.Module:
    """A copy in evaluation mode, with plain operators. Weights already on `device` are shared, so never write them."""
    shared: dict[int, Any] = {id(p): nn.Parameter(p.detach().to(device), False) for p in network.parameters()}
    shared |= {id(buffer): buffer.detach().to(device) for buffer in network.buffers()}
    twin = copy.deepcopy(network, shared).eval()
    for module in twin.modules():
        if getattr(module, "fused", None) is True:
            setattr(module, "fused", False)  # noqa: B010  (a module's attributes are typed as tensors)
    return twin


class Features(nn.Module):
    """A network without its classifier."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network.features(x)
