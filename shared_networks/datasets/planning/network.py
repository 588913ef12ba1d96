"""A patch and a network for scans of a given size and spacing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shared_networks.recipe import Network
from shared_networks.scans.geometry.orientation import THICK

_TARGETS = dict.fromkeys(("unetrpp", "vfa", "fvfa"), "shared_networks.UNETRPP") | {"lhunet": "shared_networks.LHUNet"}
_TARGETS |= {"dynunet": "monai.networks.nets.DynUNet", "segresnet": "monai.networks.nets.SegResNet"}  # as baselines
NETWORKS, TARGETS = tuple(_TARGETS), tuple(dict.fromkeys(_TARGETS.values()))
# Between these, a patch holds a tenth of a scan: on a CPU, many small steps learn more than a few large ones.
PATCH_VOXELS = {"cpu": (33_000, 260_000), "gpu": (600_000, 1_100_000)}
_LHUNET_WIDTHS = {"cpu": (4, 8, 32, 48, 64, 64), "gpu": (16, 32, 48, 64, 96, 128)}
_STACK_WIDTHS = _LHUNET_WIDTHS | {"cpu": (8, 16, 32, 48, 48, 64)}  # in-plane kernels pay for wider fine levels
_UNETRPP_WIDTHS = {"cpu": (16, 32, 64), "gpu": (32, 64, 128, 256)}
_DYNUNET_WIDTHS = {"cpu": (8, 16, 32, 64, 128, 128), "gpu": (32, 64, 128, 256, 320, 320)}
_SEGRESNET_WIDTH = {"cpu": 8, "gpu": 32}
_WIDEST_START = 16  # channels at the two finest levels, where a CPU spends most of its time
_VOXELS_ACROSS = 10  # the smallest structure, at least
_HALVED_FROM = (8, 8, 8)  # a shorter side of a grid is not halved again
_STACK_HALVED_FROM = (8, 5, 5)  # a stack keeps its slices, so its deepest grid is still large enough
_IN_PLANE_FROM = 1.5  # times as thick as a level's voxels are wide


def plan_network(
    kind: str, hardware: str, shape: Sequence[float], spacing_mm: Sequence[float], channels: int, classes: int
) -> Network:
    """`shape` is a typical scan's, at `spacing_mm`."""
    arguments: dict[str, Any]
    least, most = PATCH_VOXELS[hardware]
    usual = _LHUNET_WIDTHS[hardware]
    finest = max(usual[0], min(_WIDEST_START, 4 * math.ceil(classes / 4)))  # a feature for each class
    most = most * usual[0] // finest if kind == "lhunet" else most  # so that a step costs about the same
    sides = _sides(shape, spacing_mm, np.clip(math.prod(shape) / 10, min(least, most), most))
    if kind == "lhunet":
        is_stack = spacing_mm[0] >= THICK * max(spacing_mm[1:])
        strides = _strides(sides, spacing_mm, len(usual) - 1, _STACK_HALVED_FROM if is_stack else _HALVED_FROM)
        unit, in_plane = np.prod(strides, 0), _in_plane_levels(strides, spacing_mm) if is_stack else 0
        usual = _STACK_WIDTHS[hardware] if in_plane else usual
        finest = max(finest, usual[0])
        arguments = {
            "widths": [finest, max(usual[1], min(2 * finest, _WIDEST_START)), *usual[2 : len(strides) + 1]],
            "strides": strides,
            "attention": "C" if hardware == "cpu" else "SC",
            "projections": 32,
            "heads": 4,
            "up_kernels": 3,
            "out_kernel": 3,
            "in_plane_levels": in_plane,
        }
    elif kind == "dynunet":
        strides = _strides(sides, spacing_mm, len(_DYNUNET_WIDTHS[hardware]) - 1, _HALVED_FROM)
        unit, levels = np.prod(strides, 0), len(strides) + 1
        arguments = {
            "kernel_size": [3] * levels,
            "strides": [[1, 1, 1], *strides],
            "upsample_kernel_size": strides,
            "filters": list(_DYNUNET_WIDTHS[hardware][:levels]),
        }
    elif kind == "segresnet":
        unit, arguments = np.full(3, 8), {"init_filters": _SEGRESNET_WIDTH[hardware]}
    else:
        widths = _UNETRPP_WIDTHS[hardware]
        step = 4 if math.prod(sides) > 500_000 else 2
        embedding = [max(1, step // 2 ** round(math.log2(mm / min(spacing_mm)))) for mm in spacing_mm]
        unit = np.array(embedding) * 2 ** (len(widths) - 1)
        arguments = {
            "attention": "epa" if kind == "unetrpp" else kind,
            "patch_embedding": embedding,
            "widths": list(widths),
            "depths": 1 if hardware == "cpu" else 2,
            "projections": 32,
            "attention_dropout": 0.0,
        }
    patch = [
        int(step * max(1 + (axis > 0), round(side / step)))
        for axis, (side, step) in enumerate(zip(sides, unit, strict=True))
    ]
    common: dict[str, Any] = {"in_channels": channels, "out_channels": classes}
    if _TARGETS[kind].startswith("monai."):
        arguments = {"spatial_dims": 3} | common | arguments
    else:
        arguments = common | {"patch_size": patch} | arguments | {"dropout": 0.0, "head_layout": "aligned"}
    return Network.model_validate({"target": _TARGETS[kind], "arguments": arguments, "patch_size": patch})


def affordable_spacing(
    hardware: str, shape: Sequence[float], spacing_mm: Sequence[float], smallest_ml: float
) -> np.ndarray:
    """Coarser along its finest axes, if a scan is over ten of the largest patches and the structures allow."""
    spacing, extent = np.array(spacing_mm, float), np.multiply(shape, spacing_mm)
    coarsest, floor = 10 * smallest_ml ** (1 / 3) / _VOXELS_ACROSS, spacing.min()
    while np.prod(extent / np.maximum(spacing, floor)) > 10 * PATCH_VOXELS[hardware][1] and 1.02 * floor <= coarsest:
        floor *= 1.02
    return np.maximum(spacing, round(floor, 2)) if floor > 1.2 * spacing.min() else spacing


def _sides(shape: Sequence[float], spacing_mm: Sequence[float], voxels: float) -> np.ndarray:
    """The whole scan, cut down along its longest side in millimetres until it fits. Thick slices count double."""
    sides, spacing = np.array(shape, float), np.array(spacing_mm, float)
    spacing[spacing >= THICK * np.median(spacing)] *= 2
    while sides.prod() > voxels:
        sides[np.argmax(sides * spacing)] *= 0.98
    return sides


def _in_plane_levels(strides: Sequence[Sequence[int]], spacing_mm: Sequence[float]) -> int:
    """How many of the finest levels keep every slice, and have slices too far apart to share their detail."""
    levels, spacing = 0, np.array(spacing_mm, float)
    while levels < len(strides) and strides[levels][0] == 1 and spacing[0] >= _IN_PLANE_FROM * spacing[1:].max():
        levels, spacing = levels + 1, spacing * strides[levels]
    return levels


def _strides(sides: np.ndarray, spacing_mm: Sequence[float], most: int, shortest: Sequence[int]) -> list[list[int]]:
    """Halve the axes that are still fine and long enough. A last level keeps its size, if the patch is small."""
    strides: list[list[int]] = []
    spacing = np.array(spacing_mm, float)
    while len(strides) < most and (long := sides >= shortest).any():
        step = np.where(long & (spacing < 2 * spacing[long].min()), 2, 1)
        strides.append(step.tolist())
        sides, spacing = sides / step, spacing * step
    return strides + [[1, 1, 1]] * (4 - len(strides))
