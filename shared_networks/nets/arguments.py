"""Checks of the networks' arguments and inputs."""

from collections.abc import Collection, Sequence
from numbers import Integral

import torch
from torch import Tensor

from shared_networks.errors import InputError

Sizes = int | Sequence[int]


def whole_numbers(name: str, given: Sizes, count: int) -> list[int]:
    """`count` positive integers, from that many or from one that stands for all."""
    values = list(given) if isinstance(given, Sequence) else [given] * count
    if len(values) != count or not all(isinstance(value, Integral) and value > 0 for value in values):
        raise InputError(f"{name} is {given!r}, but must be a positive whole number, or a list of {count} of them.")
    return [int(value) for value in values]


def check_choice(name: str, given: str, choices: Collection[str]) -> None:
    if given not in choices:
        raise InputError(f"{name} is {given!r}, but must be one of {', '.join(map(repr, choices))}.")


def check_heads(heads: int, width: int) -> None:
    if width % heads:
        raise InputError(f"{heads} heads cannot share a width of {width}. Choose heads that divide the widths.")


def grids_of(patch_size: list[int], strides: Sequence[list[int]]) -> list[list[int]]:
    """The patch, and the grid that is left after each stride."""
    grids, total = [patch_size], [1, 1, 1]
    for stride in strides:
        total = [a * b for a, b in zip(total, stride, strict=True)]
        grids.append([size // step for size, step in zip(patch_size, total, strict=True)])
    if any(size % step for size, step in zip(patch_size, total, strict=True)):
        raise InputError(f"patch_size is {patch_size}, but the strides need a multiple of {total}.")
    return grids


def check_window(x: Tensor, window_shape: list[int]) -> None:
    """A window of another shape but as many voxels would run, and give nonsense."""
    if not torch.jit.is_tracing() and list(x.shape[1:]) != window_shape:
        raise InputError(
            f"This network takes batches of shape {window_shape} (channels, z, y, x), but got {list(x.shape)}. "
            "Use a sliding window of the patch's size."
        )
