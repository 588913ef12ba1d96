"""The GPU's layers against PyTorch's. Without a GPU, tests/ops/test_kernels.py runs these in the interpreter."""

import random

import pytest
import torch
from torch import nn

from shared_networks.engines.agreement import check_agreement, seeded_windows
from shared_networks.engines.copies import inference_copy
from shared_networks.engines.cuda.engines import HalfEngine, PlainEngine, true_fp32
from shared_networks.nets.attention import ChannelAttention
from shared_networks.nets.blocks import ResBlock
from tests import tiny

cuda_layers = pytest.importorskip("shared_networks.engines.cuda.layers")


def assert_rewrite_is_exact(layer, device, *shapes):
    torch.manual_seed(0)
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point() and tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    inputs = [torch.randn(shape) + 0.5 for shape in shapes]
    faster = cuda_layers.rewritten(inference_copy(layer, device), torch.float32)
    assert type(faster) is not type(layer)
    with torch.no_grad(), true_fp32():
        found = faster(*(x.to(device) for x in inputs)).cpu()
        torch.testing.assert_close(found, layer.eval()(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_convolutions_of_any_shape(kernel_device, seed):
    choose = random.Random(seed).choice
    widths, grid = [choose([1, 3, 6, 16]) for _ in range(2)], [choose([1, 2, 3]), choose([2, 3]), choose([3, 4, 8])]
    kernel, stride = [choose([1, 3, 5, 7]) for _ in range(3)], [choose([1, 2, 4]) for _ in range(3)]
    padding = [size // 2 for size in kernel]
    if seed % 4 == 0:
        conv = nn.ConvTranspose3d(*widths, stride, stride)
    elif seed % 4 == 1:
        conv = nn.ConvTranspose3d(*widths, kernel, stride, padding, [step - 1 for step in stride], bias=False)
    else:
        conv = nn.Conv3d(*widths, kernel, padding=padding)
    assert_rewrite_is_exact(conv, kernel_device, (2, widths[0], *grid))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv3d(6, 6, 3, padding=2, dilation=2, groups=6),
        nn.GroupNorm(2, 6),
        nn.InstanceNorm3d(6),
        nn.LayerNorm(5),
        nn.MaxPool3d((1, 2, 2)),
        nn.AvgPool3d(2),
        ResBlock(6, 6),
        ResBlock(6, 3, (5, 5, 5), norm=nn.InstanceNorm3d),
        ResBlock(6, 3, (1, 3, 3)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_other_layers(kernel_device, layer):
    assert_rewrite_is_exact(layer, kernel_device, (2, 6, 3, 4, 5))


def test_channel_attention_over_many_tokens(kernel_device):
    assert_rewrite_is_exact(ChannelAttention(3), kernel_device, *[(2, 1200, 6)] * 3)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv3d(4, 4, 3),
        nn.Conv3d(4, 4, 3, stride=2, padding=1),
        nn.Conv3d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv3d(4, 4, 3, padding=1, groups=2),
        nn.ConvTranspose3d(4, 4, 3, 2),
        nn.MaxPool3d(3, 2),
        nn.InstanceNorm3d(4, track_running_stats=True),
    ],
)
def test_layers_with_no_exact_rewrite_are_kept(layer):
    assert type(cuda_layers.rewritten(layer, torch.float32)) is type(layer)


@pytest.mark.parametrize("kind", tiny.TINY)
def test_whole_networks_in_fp16(kernel_device, kind):
    patch = (4, 8, 16)
    network = tiny.lively(tiny.TINY[kind], patch_size=patch, **({"attention": "S"} if kind == "lhunet" else {}))
    if kind == "lhunet":
        network.encoder[-1][2] = nn.Identity()  # one hybrid block is enough, as the interpreter takes seconds for each
    plain, windows = PlainEngine(network, kernel_device), seeded_windows((1, *patch), 2).to(kernel_device)
    engine = HalfEngine(plain, windows, 2, torch.float16, kernels=True, graph=False)
    assert check_agreement(engine, plain, windows, "half").error < 3e-3  # a lost branch would give more
