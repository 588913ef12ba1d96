"""Winograd's minimal filtering along one axis: `tile` outputs of a k-tap filter from tile + k - 1 products."""

import torch
from torch import Tensor

# Where the polynomials are evaluated, besides infinity. These keep fp32 rounding near 1e-6.
POINTS = (1.0, 0.0, -1.0, 2.0, -0.5, -2.0, 0.5, 1.5, -2 / 3)
TILE = 4


def _evaluation(points: int, terms: int) -> Tensor:
    finite = torch.tensor(POINTS[: points - 1], dtype=torch.float64).unsqueeze(1) ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms, dtype=torch.float64)[-1:]])


def transforms(size: int, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Matrices for a size-keeping filter of a line of `size` values, in P products for each of T tiles.

    They take the line to (P·T), the filter to (P), and the products (P·T) back to the line. What is added to the first
    product reaches all of a tile's outputs unchanged.
    """
    points, tiles = TILE + taps - 1, -(-size // TILE)
    forward, back = torch.linalg.inv(_evaluation(points, points)).T, _evaluation(points, TILE).T
    spread = torch.zeros(points, tiles, tiles * TILE + taps - 1)
    collect = torch.zeros(tiles * TILE, points, tiles)
    for tile in range(tiles):
        spread[:, tile, tile * TILE : tile * TILE + points] = forward
        collect[tile * TILE : (tile + 1) * TILE, :, tile] = back
    spread = spread[:, :, taps // 2 : taps // 2 + size]
    return spread.flatten(0, 1).contiguous(), _evaluation(points, taps), collect[:size].flatten(1)
