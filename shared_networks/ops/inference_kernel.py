"""Triton kernels, with no gradients, for the steps of inference that PyTorch does slowly on narrow tensors.

All tensors here have their channels last, as their last axis. Arithmetic is fp32.
"""

# mypy: disable-error-code="no-untyped-def"
# Triton reads a kernel's annotations itself, and only `tl.constexpr` belongs there.

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_FEW_KEYS = 256


@triton.jit(do_not_specialize=["units", "units_each", "run", "pitch", "runs", "height", "block_z", "block_y"])
def finish_kernel(
    Blocks, Scale, Shift, Residual, Out, slope,
    units, units_each, run, pitch, runs, height, block_z, block_y, UNIT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Sizes count units of UNIT values. A run is what a block holds of one line of voxels; a line has `runs`."""
    unit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, lane = (unit < units)[:, None], tl.arange(0, UNIT)[None, :]
    within, x, line = unit % run, unit // run % runs, unit // run // runs
    y, z = line % height, line // height
    block = (z // block_z * (height // block_y) + y // block_y) * runs + x
    source = block.to(tl.int64) * pitch + (z % block_z * block_y + y % block_y) * run + within
    value = tl.load(Blocks + source[:, None] * UNIT + lane, live).to(tl.float32)
    if Scale is not None:
        within += unit // units_each * run
        value *= tl.load(Scale + within[:, None] * UNIT + lane, live)
    value += tl.load(Shift + within[:, None] * UNIT + lane, live)
    place = unit.to(tl.int64)[:, None] * UNIT + lane
    if Residual is not None:
        value += tl.load(Residual + place, live).to(tl.float32)
    tl.store(Out + place, tl.where(value < 0, value * slope, value), live)


def finish(
    blocks: Tensor,
    block: Sequence[int],
    channels: int,
    shift: Tensor,
    scale: Tensor | None = None,
    residual: Tensor | None = None,
    slope: float = 1.0,
) -> Tensor:
    """leaky_relu(x × scale + shift + residual) in one pass, where x is `blocks` laid out on the voxel grid.

    Each cell of `blocks` (B, D, H, W, any) starts with a row-major `block` of voxels of `channels` values. `shift` is
    fp32, for a block's line of voxels: (block x × channels,) alone, or like `scale` with a row for each of the batch.
    """
    batch, depth, height, runs, pitch = blocks.shape
    out = blocks.new_empty((batch, depth * block[0], height * block[1], runs * block[2], channels))
    run = block[2] * channels
    unit = math.gcd(8, run, pitch)
    units, per_program = out.numel() // unit, 1024 // unit
    sizes = (units, units // batch, run // unit, pitch // unit, runs, out.shape[2], block[0], block[1])
    residual = None if residual is None else residual.contiguous()
    finish_kernel[(triton.cdiv(units, per_program),)](
        blocks.contiguous(), scale, shift, residual, out, slope, *sizes, unit, per_program
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def layer_norm_kernel(
    X, Weight, Bias, Out, epsilon, rows, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr
):
    row, column = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, PADDED)[None, :]
    place, live = row.to(tl.int64) * SIZE + column, (row < rows) & (column < SIZE)
    x = tl.load(X + place, live, 0.0).to(tl.float32)
    x = tl.where(live, x - tl.sum(x, 1)[:, None] / SIZE, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
    tl.store(Out + place, x * tl.load(Weight + column, column < SIZE) + tl.load(Bias + column, column < SIZE), live)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Many rows to a program, where PyTorch gives each row of 32 values a whole thread block."""
    out, size = x.new_empty(x.shape), x.shape[-1]
    rows, padded = x.numel() // size, triton.next_power_of_2(size)
    block = max(1, 2048 // padded)
    layer_norm_kernel[(triton.cdiv(rows, block),)](
        x.contiguous(), weight, bias, out, epsilon, rows, size, padded, block
    )
    return out


@triton.jit(do_not_specialize=["voxels", "depth", "height", "width", "dilation"])
def depthwise_kernel(
    X, Weight, Bias, Out, voxels, depth, height, width, dilation,
    TAPS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    voxel, column = (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, PADDED)[None, :]
    place, live = voxel.to(tl.int64) * SIZE + column, (voxel < voxels) & (column < SIZE)
    z, y, x = voxel // (height * width) % depth, voxel // width % height, voxel % width
    total = tl.zeros([BLOCK, PADDED], tl.float32)
    for line in range(TAPS * TAPS):
        dz, dy = (line // TAPS - TAPS // 2) * dilation, (line % TAPS - TAPS // 2) * dilation
        inside = live & (z + dz >= 0) & (z + dz < depth) & (y + dy >= 0) & (y + dy < height)
        for tap in tl.static_range(TAPS):
            dx = (tap - TAPS // 2) * dilation
            step = ((dz * height + dy) * width + dx) * SIZE
            value = tl.load(X + place + step, inside & (x + dx >= 0) & (x + dx < width), 0.0).to(tl.float32)
            total += value * tl.load(Weight + (line * TAPS + tap) * SIZE + column, column < SIZE)
    tl.store(Out + place, total + tl.load(Bias + column, column < SIZE), live)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """A size-keeping convolution of each channel of (B, D, H, W, C) with its own cube of `weight` (k, k, k, C)."""
    out, size = x.new_empty(x.shape), x.shape[-1]
    voxels, padded = x.numel() // size, triton.next_power_of_2(size)
    block = max(1, (2048 if x.numel() > 2**20 else 512) // padded)  # small grids need small programs to fill the GPU
    depthwise_kernel[(triton.cdiv(voxels, block),)](
        x.contiguous(), weight, bias, out, voxels, *x.shape[1:4], dilation, len(weight), size, padded, block
    )
    return out


@triton.jit(do_not_specialize=["heads", "tokens", "groups"])
def few_keys_kernel(
    Q, K, V, Bias, Out, Lse, heads, tokens, groups,
    KEYS: tl.constexpr, PADDED_KEYS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0) % groups  # (batch, head) runs fastest, so the whole batch finds the bias in the cache
    token = (tl.program_id(0) // groups * BLOCK + tl.arange(0, BLOCK))[:, None]
    key, column = tl.arange(0, PADDED_KEYS), tl.arange(0, PADDED)[None, :]
    row, live = group.to(tl.int64) * tokens + token, token < tokens
    table, listed = (group * KEYS + key[:, None]) * SIZE + column, (key[:, None] < KEYS) & (column < SIZE)
    v = tl.load(V + table, listed, 0.0)
    q = tl.load(Q + row * SIZE + column, live & (column < SIZE), 0.0).to(v.dtype)
    scores = tl.dot(q, tl.trans(tl.load(K + table, listed, 0.0).to(v.dtype)))
    if Bias is not None:
        place = ((group % heads).to(tl.int64) * tokens + token) * KEYS + key[None, :]
        scores += tl.load(Bias + place, live & (key[None, :] < KEYS), 0.0).to(tl.float32)
    scores = tl.where(key[None, :] < KEYS, scores, float("-inf"))
    peak = tl.max(scores, 1)[:, None]
    weights = tl.exp(scores - peak)
    total = tl.sum(weights, 1)[:, None]
    tl.store(Out + row * SIZE + column, tl.dot(weights.to(v.dtype), v) / total, live & (column < SIZE))
    tl.store(Lse + row, peak + tl.log(total), live)


def attend_to_few(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """softmax(q kᵀ + bias) v and its logsumexp, for q (B, h, N, d), k and v (B, h, L, d) and bias (h, N, L)."""
    batch, heads, tokens, size = q.shape
    out, lse = v.new_empty(q.shape), v.new_empty(q.shape[:3], dtype=torch.float32)
    keys, block = k.shape[2], 64
    padded_keys, padded = (max(16, triton.next_power_of_2(count)) for count in (keys, size))
    few_keys_kernel[(triton.cdiv(tokens, block) * batch * heads,)](
        *(q.contiguous(), k.contiguous(), v.contiguous(), bias, out, lse),
        *(heads, tokens, batch * heads, keys, padded_keys, size, padded, block),
    )
    return out, lse
