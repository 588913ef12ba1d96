"""The record kept beside an export: what it was made from, with, and for."""

from pathlib import Path
from typing import Literal

import torch
from torch import nn

from shared_networks.errors import InputError
from shared_networks.nets.stages import Stage
from shared_networks.recipe import Facts

ONNX_FILE = "models/model.onnx"


class ExportRecord(Facts):
    format_version: Literal[1] = 1
    file_sha256: str
    weights_hash: str
    window_shape: tuple[int, ...]
    precision: Literal["fp16", "fp32"]
    max_batch: int | None  # an ONNX graph has no limit
    versions: dict[str, str]
    gpu: str | None
    agreement: str


def plan_file(module: nn.Module) -> str:
    """Where in a bundle the TensorRT engine of a network lies, or that of one of its stages."""
    return f"models/stages/{module.output.name}.plan" if isinstance(module, Stage) else "models/model.plan"


def record_path(export: Path) -> Path:
    return export.with_name(f"{export.name}.json")


def gpu_name(device: torch.device) -> str:
    if device.type != "cuda" or not torch.cuda.is_available():
        raise InputError("TensorRT needs an NVIDIA GPU, and none is in use. Without one, use configs/inference.json.")
    return torch.cuda.get_device_name(device)
