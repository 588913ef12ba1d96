"""The papers' authors' checkpoints, renamed into this project's state dicts."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from shared_networks.errors import InputError
from shared_networks.nets.attention import ProjectedAttention
from shared_networks.nets.checkpoint import read_checkpoint
from shared_networks.nets.lhunet import LHUNet
from shared_networks.nets.unetrpp import UNETRPP
from shared_networks.nets.voxel_attention import FullVoxelAttention

# Their name's pattern, and ours. Each list is applied in order.
Renames = list[tuple[str, str | Callable[[re.Match[str]], str]]]

_RES_BLOCK: Renames = [
    (rf"\.{theirs.format(number)}\.", f".{ours}.{place}.")
    for number, ours in enumerate(("first", "second", "shortcut"), 1)
    for place, theirs in enumerate((r"conv{}\.conv", "norm{}"))
]
_HYBRID_BLOCK: Renames = [
    (r"\.gamma$", ".attention_scale"),
    (r"\.delta$", ".large_kernel_scale"),
    (r"\.pos_embed$", ".attention.position"),
    (r"(?<=\d|d)\.norm\.", ".attention.norm."),
    (r"\.bnorm\.", ".norm."),
    (r"\.attn\.temperature$", ".attention.attend.temperature"),
    (r"\.attn\.[EF]\.", ".attention.attend.key_map."),
    (r"\.attn\.norm\.", ".attention.out_norm."),
    (r"\.attn\.", ".attention."),
    (r"\.lka\.proj_1\.", ".large_kernel.enter."),
    (r"\.lka\.proj_2\.", ".large_kernel.leave."),
    (r"\.lka\.spatial_gating_unit\.conv0\.", ".large_kernel.near."),
    (r"\.lka\.spatial_gating_unit\.conv_spatial\.", ".large_kernel.far."),
    (r"\.lka\.spatial_gating_unit\.conv1\.", ".large_kernel.gate."),
    (r"\.lka\.spatial_gating_unit\.deform_conv\.", ".large_kernel.deform."),
    (r"\.conv_offset\.", ".offsets."),
    (r"\.conv3\.", ".refine.res.0."),
    (r"\.conv1\.(1\.)?", ".refine.mix."),
]
_PAIRED_BLOCK: Renames = [
    (r"\.gamma$", ".scale"),
    (r"\.pos_embed$", ".position"),
    (r"\.conv51\.", ".refine.res.0."),
    (r"\.conv52\.", ".refine.res.1."),
    (r"\.conv8\.1\.", ".refine.mix."),
    (r"\.epa_block\.qkvv\.", ".qkvv."),
    (r"\.epa_block\.out_proj\.", ".fuse.spatial."),
    (r"\.epa_block\.out_proj2\.", ".fuse.channel."),
    (r"\.epa_block\.", ".spatial."),
    (r"\.spatial\.EF$", ".spatial.key_map.weight"),
    (r"\.spatial\.E\.", ".spatial.key_map."),
    (r"\.relative_pos_bias_local$", ".window.bias"),
    (r"\.learnable_tokens$", ".tap_tokens"),
    (r"\.learnable_bias$", ".tap_bias"),
    (r"\.spatial\.sr\.", ".spatial.pooled.mix."),
    (r"\.spatial\.(norm|kv)\.", r".spatial.pooled.\1."),
    (r"\.cpb_fc1\.", ".position_bias.hidden."),
    (r"\.cpb_fc2\.", ".position_bias.out."),
]


def _lhunet_renames(network: LHUNet) -> Renames:
    hybrid = sum(not isinstance(level.hybrid, nn.Identity) for level in network.decoder)
    plain = len(network.encoder) - hybrid
    return [
        (r"^init\.", "stem."),
        (r"^cnn_encoder\.encoder_blocks\.", "encoder."),
        (r"^hyb_encoder\.downs\.(\d+)\.", lambda found: f"encoder.{plain + int(found[1])}."),
        (r"^hyb_encoder\.vits\.(\d+)\.0\.", lambda found: f"encoder.{plain + int(found[1])}.2."),
        (r"^hyb_encoder\.convs\.(\d+)\.", lambda found: f"encoder.{plain + int(found[1])}.3."),
        (r"^hyb_decoder\.ups\.(\d+)\.conv\.", r"decoder.\1.up."),
        (r"^hyb_decoder\.convs_o\.(\d+)\.", r"decoder.\1.join.res."),
        (r"^hyb_decoder\.vits\.(\d+)\.0\.", r"decoder.\1.hybrid."),
        (r"^cnn_decoder\.ups\.(\d+)\.conv\.", lambda found: f"decoder.{hybrid + int(found[1])}.up."),
        (r"^cnn_decoder\.convs\.(\d+)\.", lambda found: f"decoder.{hybrid + int(found[1])}.join.res."),
        (r"^out_skip\.", "image_skip."),
        (r"^out\.0\.", "out.res."),
        (r"^out\.1\.conv\.conv\.", "classifier."),
        *_RES_BLOCK,
        *_HYBRID_BLOCK,
    ]


def _unetrpp_renames(network: UNETRPP) -> Renames:
    two_maps = any(isinstance(m, ProjectedAttention) and m.value_map is not None for m in network.modules())
    swapped = any(isinstance(module, FullVoxelAttention) for module in network.modules())
    return [
        (r"\.epa_block\.temperature$", ".spatial.temperature" if swapped else ".channel.temperature"),
        (r"\.epa_block\.temperature2$", ".channel.temperature" if swapped else ".spatial.temperature"),
        (r"^unetr_pp_encoder\.downsample_layers\.(\d\.\d)\.(conv\.)?", r"encoder.\1."),
        (r"^unetr_pp_encoder\.stages\.(\d)\.", r"encoder.\1.2."),
        (r"^encoder1\.", "image_skip."),
        (r"^decoder2\.", "out."),
        (r"^decoder([345])\.", lambda found: f"decoder.{5 - int(found[1])}."),
        (r"\.transp_conv\.conv\.", ".up."),
        (r"\.decoder_block\.0\.", ".blocks."),
        (r"^out1\.conv\.conv\.", "classifier."),
        (r"^out2\.conv\.conv\.", "second_head."),
        (r"^out3\.conv\.conv\.", "third_head."),
        *_RES_BLOCK,
        *_PAIRED_BLOCK,
        (r"\.spatial\.F\.", ".spatial.value_map." if two_maps else ".spatial.key_map."),
    ]


def _their_weights(path: Path) -> dict[str, Tensor]:
    content = read_checkpoint(path)
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict) or not state or not all(isinstance(key, str) for key in state):
        raise InputError(f"{path} holds no weights. Give an nnU-Net .model file or a Lightning .ckpt file.")
    if any(key.startswith("model.") for key in state):  # Lightning, whose other keys belong to losses and metrics
        state = {key.removeprefix("model."): value for key, value in state.items() if key.startswith("model.")}
    return {key.removeprefix("module."): value for key, value in state.items()}


def read_authors_checkpoint(path: Path, network: nn.Module) -> dict[str, Tensor]:
    """The state dict for `network` from an nnU-Net v1 or Lightning checkpoint. No pickled code is run."""
    if isinstance(network, LHUNet):
        renames = _lhunet_renames(network)
    elif isinstance(network, UNETRPP):
        renames = _unetrpp_renames(network)
    else:
        raise InputError(
            f"{path}: only LHU-Net's and UNETR++'s weights can be imported, not {type(network).__name__}'s."
        )

    def mismatch(what: str) -> InputError:
        return InputError(f"{path} does not fit this network: {what}. Use the bundle of its network and dataset.")

    expected = network.state_dict()
    state: dict[str, Tensor] = {}
    for theirs, tensor in _their_weights(path).items():
        name = theirs
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if name not in expected or not isinstance(tensor, Tensor):
            raise mismatch(f"there is no place for its {theirs}")
        shape = tuple(tensor.shape)
        if theirs.endswith(".EF"):
            tensor = tensor.transpose(0, -1)
        elif name.endswith("_scale"):
            tensor = tensor.unsqueeze(0)
        if tensor.shape != expected[name].shape:
            raise mismatch(f"its {theirs} has shape {shape}, but {name} needs {tuple(expected[name].shape)}")
        if not tensor.isfinite().all():
            raise InputError(f"{path}: {theirs} holds values that are not finite. Download the file again.")
        tensor = tensor.to(expected[name].dtype).contiguous()
        if not torch.equal(state.setdefault(name, tensor), tensor):
            raise mismatch(f"its {theirs} differs from the tensor that it is tied to here")
    if missing := [name for name in expected if name not in state]:
        raise mismatch(f"it has nothing for {missing[0]}")
    return {name: state[name] for name in expected}
