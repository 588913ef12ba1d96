"""Runs a network on windows, with the fastest engine that agrees with plain PyTorch."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared_networks.engines.agreement import seeded_windows
from shared_networks.engines.copies import Features, inference_copy
from shared_networks.nets.arguments import check_choice

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        network: nn.Module,
        window_shape: Sequence[int],
        device: torch.device | str,
        engine: str = "auto",
        precision: str = "auto",
        prefer_features: bool = False,
        bundle_root: Path | str | None = None,
    ) -> None:
        check_choice("engine", engine, ("auto", "plain", "torch", "openvino", "tensorrt"))
        check_choice("precision", precision, ("auto", "fp32"))
        self.device = torch.device(device)
        self.gives_features = prefer_features and engine != "tensorrt" and hasattr(network, "features")
        plain = inference_copy(network, self.device)
        self.plain = Features(plain) if self.gives_features else plain
        self._engine: Any = self.plain
        if engine == "tensorrt":
            from shared_networks.engines.trt_engine import load_tensorrt_engine

            self._engine = load_tensorrt_engine(network, tuple(window_shape), self.device, bundle_root)
        elif self.device.type == "cuda" and engine != "plain" and precision == "auto":
            from shared_networks.engines.cuda import build_cuda_engine

            self._engine = build_cuda_engine(self.plain, seeded_windows(tuple(window_shape), 2).to(self.device))

    @property
    def name(self) -> str:
        return getattr(self._engine, "name", "plain PyTorch, fp32")

    @property
    def batch_size(self) -> int:
        return getattr(self._engine, "batch_size", 1)

    def expect(self, windows: int) -> None:
        """Announce work ahead."""

    @torch.no_grad()
    def __call__(self, windows: Tensor) -> Tensor:
        return self._engine(windows)
