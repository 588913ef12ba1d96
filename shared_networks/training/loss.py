"""Soft Dice plus cross-entropy, with deep supervision."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shared_networks.recipe import Loss

_SMOOTHING = 1e-5


class DiceCrossEntropy(nn.Module):
    """MONAI's `DiceCELoss` with one softmax for both terms, and no step that waits for the GPU."""

    def __init__(self, settings: Loss) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, heads: Sequence[Tensor], classes: Tensor) -> Tensor:
        """`heads` are logits (B, K, ...), finest first. `classes` (B, z, y, x) lies on the finest grid."""
        terms = [
            weight * self._one(logits, classes)
            for weight, logits in zip(self.settings.head_weights, heads, strict=False)
        ]
        return torch.stack(terms).sum()

    def _one(self, logits: Tensor, classes: Tensor) -> Tensor:
        if logits.shape[2:] != classes.shape[1:]:
            classes = F.interpolate(classes[:, None].float(), logits.shape[2:], mode="nearest-exact")[:, 0]
        logs = logits.flatten(2).to(torch.float32, memory_format=torch.contiguous_format).contiguous().log_softmax(1)
        truth = (classes.flatten(1)[:, None] == torch.arange(logs.shape[1], device=logs.device)[:, None]).float()
        cross_entropy = -(logs * truth).sum() / classes.numel()
        shares, over = logs.exp(), (0, 2) if self.settings.dice_over_batch else (2,)
        dice = (2 * (shares * truth).sum(over) + _SMOOTHING) / (shares.sum(over) + truth.sum(over) + _SMOOTHING)
        dice = dice if self.settings.dice_background else dice[..., 1:]
        return self.settings.dice_weight * (1 - dice.mean()) + self.settings.cross_entropy_weight * cross_entropy
