"""Shapes that tracing records as constants, so that the batch is an exported graph's only variable size."""

from torch import Tensor


def item_shape(x: Tensor) -> list[int]:
    """The shape of one item of a batch."""
    return [int(size) for size in x.shape[1:]]


def reshape_items(x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape([x.shape[0]] + shape)  # noqa: RUF005  (TorchScript cannot unpack into a list)
