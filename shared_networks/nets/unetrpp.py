"""UNETR++ with its own attention (EPA) or voxel-focused attention (VFA, FVFA), following the authors' code."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shared_networks.errors import InputError
from shared_networks.nets.arguments import Sizes, check_choice, check_heads, check_window, grids_of, whole_numbers
from shared_networks.nets.attention import HEAD_LAYOUTS, ChannelAttention, ProjectedAttention
from shared_networks.nets.blocks import Refine, ResBlock
from shared_networks.nets.paired import EPA_FORMS, PairedBlock, projected_attention
from shared_networks.nets.voxel_attention import FullVoxelAttention, VoxelAttention
from shared_networks.ops.small_grids import keep_small_grids_exact


class DecoderStage(nn.Module):
    def __init__(self, in_width: int, width: int, stride: list[int], blocks: nn.Module) -> None:
        super().__init__()
        z, y, x = stride
        self.up = nn.ConvTranspose3d(in_width, width, (z, y, x), (z, y, x), bias=False)
        self.blocks = blocks

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return self.blocks(self.up(x) + skip)


class UNETRPP(nn.Module):
    """A U-shaped transformer with paired spatial and channel attention: (B, channels, z, y, x) to logits.

    Args:
        in_channels: channels of the image.
        out_channels: classes, background included.
        patch_size: the only (z, y, x) size that the network takes.
        attention: the spatial branch: "epa", "vfa" or "fvfa".
        patch_embedding: how the first stage shrinks the patch. Each later stage halves the one before.
        widths: channels of each stage, at least three. Full resolution has half the first.
        depths: blocks in each stage, in the encoder and again in the decoder.
        heads: of every block.
        encoder_heads: where the encoder's differ.
        projections: mixtures that EPA attends to, for each stage. By default 64, and 32 in the deepest.
        epa_form: keys and values have one projection ("shared") or two ("separate"); "summed" has one without bias,
            and adds the two branches.
        res_blocks: residual blocks that end each block.
        dropout: the share of channels that a block drops.
        attention_dropout: on attention weights.
        decoder_attention_dropout: where the decoder's differs.
        head_layout: "authors" scrambles the spatial heads of EPA and VFA across voxels, as their weights need;
            "aligned" does not.

    Where a list is asked for, one number stands for all its entries.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        patch_size: Sizes,
        attention: str = "epa",
        patch_embedding: Sizes = 4,
        widths: Sequence[int] = (32, 64, 128, 256),
        depths: Sizes = 3,
        heads: int = 4,
        encoder_heads: int | None = None,
        projections: Sizes | None = None,
        epa_form: str = "shared",
        res_blocks: int = 1,
        dropout: float = 0.1,
        attention_dropout: float = 0.1,
        decoder_attention_dropout: float | None = None,
        head_layout: str = "authors",
    ) -> None:
        super().__init__()
        stages = len(widths)
        widths = whole_numbers("widths", widths, stages)
        if stages < 3 or any(width % 2 for width in widths):
            raise InputError(f"widths is {widths}, but must be at least three even numbers.")
        check_choice("attention", attention, ("epa", "vfa", "fvfa"))
        check_choice("epa_form", epa_form, EPA_FORMS)
        check_choice("head_layout", head_layout, HEAD_LAYOUTS)
        encoder_heads = heads if encoder_heads is None else encoder_heads
        whole_numbers("(in_channels, out_channels)", (in_channels, out_channels), 2)
        whole_numbers("(heads, encoder_heads, res_blocks)", (heads, encoder_heads, res_blocks), 3)
        steps = [whole_numbers("patch_embedding", patch_embedding, 3)] + [[2, 2, 2]] * (stages - 1)
        patch, *grids = grids_of(whole_numbers("patch_size", patch_size, 3), steps)
        counts = whole_numbers("depths", depths, stages)
        mixtures = whole_numbers("projections", projections or [64] * (stages - 1) + [32], stages)
        scrambled, summed = head_layout == "authors", attention == "epa" and epa_form == "summed"

        def block(stage: int, heads: int, rate: float) -> PairedBlock:
            width, grid, voxels = widths[stage], grids[stage], math.prod(grids[stage])
            check_heads(heads, width)
            spatial: ProjectedAttention | VoxelAttention | FullVoxelAttention
            if attention == "epa":
                spatial = projected_attention(epa_form, heads, voxels, mixtures[stage], scrambled, rate)
            elif attention == "vfa":
                spatial = VoxelAttention(width, heads, grid, scrambled, rate)
            else:
                spatial = FullVoxelAttention(width, heads, grid, 2 ** (stages - 1 - stage), rate)
            refine = Refine(width, res_blocks, dropout)
            return PairedBlock(width, voxels, spatial, ChannelAttention(heads, rate), summed, refine)

        self.window_shape = [in_channels, *patch]
        self.encoder = nn.ModuleList()
        for stage, (above, width, (z, y, x)) in enumerate(zip([in_channels, *widths], widths, steps, strict=False)):
            down = nn.Conv3d(above, width, (z, y, x), (z, y, x), bias=False)
            blocks = nn.Sequential(*(block(stage, encoder_heads, attention_dropout) for _ in range(counts[stage])))
            self.encoder.append(nn.Sequential(down, nn.GroupNorm(math.gcd(above, width), width), blocks))
        rate = attention_dropout if decoder_attention_dropout is None else decoder_attention_dropout
        self.decoder = nn.ModuleList()  # deepest first
        for stage in reversed(range(stages - 1)):
            blocks = nn.Sequential(*(block(stage, heads, rate) for _ in range(counts[stage])))
            self.decoder.append(DecoderStage(widths[stage + 1], widths[stage], steps[stage + 1], blocks))
        narrow = widths[0] // 2
        self.image_skip = ResBlock(in_channels, narrow, norm=nn.InstanceNorm3d)
        self.out = DecoderStage(widths[0], narrow, steps[0], ResBlock(narrow, narrow, norm=nn.InstanceNorm3d))
        self.classifier = nn.Conv3d(narrow, out_channels, 1)
        self.second_head = nn.Conv3d(widths[0], out_channels, 1)
        self.third_head = nn.Conv3d(widths[1], out_channels, 1)
        keep_small_grids_exact(self)

        bare_maps = [m.key_map for m in self.modules() if summed and isinstance(m, ProjectedAttention)]
        for module in self.encoder.modules():
            if isinstance(module, nn.Linear) and module not in bare_maps:
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def _decode(self, image: Tensor) -> list[Tensor]:
        """What each decoder stage gives, ending at full resolution."""
        check_window(image, self.window_shape)
        x, skips, decoded = image, [], []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        skips.pop()
        for stage in self.decoder:
            x = stage(x, skips.pop())
            decoded.append(x)
        decoded.append(self.out(x, self.image_skip(image)))
        return decoded

    @torch.jit.export
    def features(self, image: Tensor) -> Tensor:
        """What `classifier` turns into logits."""
        return self._decode(image)[-1]

    @torch.jit.export
    def all_heads(self, x: Tensor) -> list[Tensor]:
        """Logits for deep supervision: at full resolution, then on the grids of the first and second stages."""
        decoded = self._decode(x)
        return [self.classifier(decoded[-1]), self.second_head(decoded[-2]), self.third_head(decoded[-3])]

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x))
