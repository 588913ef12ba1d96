"""This process's place among those that `torchrun` started. Alone, it is rank 0 of 1."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shared_networks.errors import InputError


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def own_device(device: torch.device | str) -> torch.device:
    """The device, with "cuda" made this process's own GPU."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(f"device is {device!r}, but must be a name such as cpu, cuda or cuda:1.") from None
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"device is {device}, but leanseg runs only on cpu and cuda.")
    if device.type == "cpu":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device is {device}, but PyTorch finds no such GPU. Set the device to cpu.")
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count() if device.index is None else device.index
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if world_size() == 1 or dist.is_initialized():
        yield
        return
    # One rank may wait long for another: while it fills the cache, or finishes a larger share of a folder.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=2))
    yield
    dist.barrier()
    dist.destroy_process_group()


def gathered(value: Any) -> list[Any]:
    """Every rank's value, in rank order. All ranks wait here for each other."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values
