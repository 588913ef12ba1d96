"""LHU-Net (arXiv 2404.05102, as of April 2024), following the authors' code where it differs from their text."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shared_networks.errors import InputError
from shared_networks.nets.arguments import Sizes, check_choice, check_heads, check_window, grids_of, whole_numbers
from shared_networks.nets.attention import HEAD_LAYOUTS
from shared_networks.nets.blocks import Join, Kernel, ResBlock, half_of
from shared_networks.nets.hybrid import HybridBlock, SelfAttention
from shared_networks.ops.small_grids import keep_small_grids_exact


class DecoderLevel(nn.Module):
    def __init__(
        self, in_width: int, width: int, up: Kernel, join: Kernel, stride: list[int], hybrid: nn.Module
    ) -> None:
        super().__init__()
        z, y, x = stride
        self.up = nn.ConvTranspose3d(in_width, width, up, (z, y, x), half_of(up), (z - 1, y - 1, x - 1), bias=False)
        self.join = Join(width, join)
        self.hybrid = hybrid

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.hybrid(self.join(self.up(x), skip))


class LHUNet(nn.Module):
    """A light U-Net whose deepest levels mix convolutions with attention: (B, channels, z, y, x) to logits.

    Args:
        in_channels: channels of the image.
        out_channels: classes, background included.
        patch_size: the only (z, y, x) size that the network takes.
        widths: channels at each level, from full resolution down. Its length sets the depth.
        strides: how each level after the first shrinks the one before: a number, or (z, y, x).
        attention: a letter for each of the deepest levels, which are the hybrid ones: S is spatial and C is channel.
            Each also gives a hybrid block of its kind to the decoder, one level up.
        projections: mixtures that spatial attention attends to, for each letter (C ignores its entry).
        heads: for each letter.
        up_kernels: of the transposed convolution that undoes each stride.
        out_kernel: of the Out block's convolutions.
        dropout: the share of channels that a hybrid block drops.
        lka_form: "paper", or "squared" as the authors trained it on Synapse.
        head_layout: "authors" scrambles the spatial heads across voxels, as their weights need; "aligned" does not.
        in_plane_levels: how many of the finest levels convolve each slice by itself, as suits thick slices.

    Where a list is asked for, one number stands for all its entries.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        patch_size: Sizes,
        widths: Sequence[int] = (6, 12, 16, 32, 64, 128),
        strides: int | Sequence[Sizes] = 2,
        attention: str = "SSC",
        projections: Sizes = (64, 32, 32),
        heads: Sizes = (4, 4, 8),
        up_kernels: Sizes = 5,
        out_kernel: int = 5,
        dropout: float = 0.1,
        lka_form: str = "paper",
        head_layout: str = "authors",
        in_plane_levels: int = 0,
    ) -> None:
        super().__init__()
        depth = len(widths) - 1
        strides = strides if isinstance(strides, Sequence) else [strides] * depth
        if depth < 1 or len(strides) != depth:
            raise InputError(
                f"widths is {widths} and strides is {strides}, but each level but the first needs a stride."
            )
        if set(attention) - set("SC") or len(attention) > depth:
            raise InputError(f"attention is {attention!r}, but must be up to {depth} letters, each S or C.")
        check_choice("lka_form", lka_form, ("paper", "squared"))
        check_choice("head_layout", head_layout, HEAD_LAYOUTS)
        whole_numbers("(in_channels, out_channels)", (in_channels, out_channels), 2)
        widths = whole_numbers("widths", widths, depth + 1)
        steps = [whole_numbers("a stride", stride, 3) for stride in strides]
        grids = grids_of(whole_numbers("patch_size", patch_size, 3), steps)
        head_counts = whole_numbers("heads", heads, len(attention))
        mixtures = whole_numbers("projections", projections, len(attention))
        kernels = whole_numbers("up_kernels", up_kernels, depth)
        if any(kernel % 2 == 0 for kernel in kernels + whole_numbers("out_kernel", out_kernel, 1)):
            raise InputError(f"up_kernels is {up_kernels} and out_kernel is {out_kernel}, but kernels must be odd.")
        most = next((level for level, step in enumerate(steps) if step[0] > 1), depth)
        if in_plane_levels not in range(most + 1):
            raise InputError(
                f"in_plane_levels is {in_plane_levels!r}, but must be a whole number from 0 to {most}: "
                "those levels' strides must keep every slice."
            )

        def kernel(level: int, side: int = 3) -> Kernel:
            return 1 if level < in_plane_levels else side, side, side

        def hybrid(level: int, letter: int) -> HybridBlock:
            check_heads(head_counts[letter], widths[level])
            projection = mixtures[letter] if attention[letter] == "S" else None
            voxels, scrambled = math.prod(grids[level]), head_layout == "authors"
            branch = SelfAttention(widths[level], voxels, head_counts[letter], projection, scrambled)
            return HybridBlock(widths[level], branch, lka_form == "squared", dropout)

        self.window_shape = [in_channels, *grids[0]]
        self.strides, self.patch_size = steps, grids[0]
        self.stem = nn.Sequential(nn.Conv3d(in_channels, widths[0], 1), nn.PReLU(), nn.BatchNorm3d(widths[0]))
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()  # deepest first
        for above, step in enumerate(steps):
            width, letter = widths[above + 1], above + len(attention) - depth
            down = nn.Sequential(ResBlock(widths[above], width, kernel(above)), nn.MaxPool3d(tuple(step)))
            if letter >= 0:
                down.extend([hybrid(above + 1, letter), ResBlock(width, width)])
            self.encoder.append(down)
            last = hybrid(above, letter) if letter >= 0 else nn.Identity()
            up = kernel(above, kernels[above])
            self.decoder.insert(0, DecoderLevel(width, widths[above], up, kernel(above), step, last))
        self.image_skip = ResBlock(in_channels, widths[0], kernel(0, out_kernel))
        self.out = Join(widths[0], kernel(0, out_kernel))
        self.classifier = nn.Conv3d(widths[0], out_channels, 1)
        keep_small_grids_exact(self)

        for module in self.modules():
            if isinstance(module, nn.Conv3d | nn.Linear) and module is not self.stem[0]:
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def train_on(self, patch_size: Sequence[int]) -> None:
        """Take smaller patches, to train quickly. Attention has weights for each voxel, so it rests meanwhile."""
        self.window_shape[1:] = grids_of(list(patch_size), self.strides)[0]
        for block in self.modules():
            if isinstance(block, HybridBlock):
                block.attends = list(patch_size) == self.patch_size

    @torch.jit.export
    def features(self, image: Tensor) -> Tensor:
        """What `classifier` turns into logits."""
        check_window(image, self.window_shape)
        x = self.stem(image)
        skips = []
        for level in self.encoder:
            skips.append(x)
            x = level(x)
        for level in self.decoder:
            x = level(x, skips.pop())
        return self.out(x, self.image_skip(image))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))
