import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shared_networks.engines.agreement import check_agreement
from shared_networks.engines.cpu.engines import OpenVinoEngine
from shared_networks.engines.cpu.rewrites import convolutions, deform, winograd
from shared_networks.engines.cpu.rewrites.convolutions import Conv, Upsample
from shared_networks.engines.cpu.rewrites.network import rewrite
from shared_networks.engines.cpu.rewrites.norms import NormedRes
from shared_networks.engines.cpu.rewrites.target import Target
from shared_networks.engines.export.onnx_graph import export_onnx
from shared_networks.nets.blocks import ResBlock
from shared_networks.ops.deform.plain import DeformConv3d
from tests.tiny import PATCH, TINY, lively

ODD = {"patch_size": (4, 40, 24), "in_channels": 3}  # the deepest grid is 1×5×3
VARIANTS = [
    *((kind, {}) for kind in TINY),
    *((kind, ODD | {"head_layout": "aligned"}) for kind in TINY),
    ("lhunet", {"widths": [6, 12, 16, 16], "up_kernels": [7, 5, 5], "out_kernel": 5, "lka_form": "squared"}),
    ("lhunet", {"strides": [1, [1, 3, 2], 2], "attention": "CSS"}),
    ("lhunet", {"strides": [[1, 2, 2], [1, 2, 2], 2], "in_plane_levels": 2}),
    ("unetrpp", {"epa_form": "separate", "res_blocks": 2}),
    ("unetrpp", {"epa_form": "summed", "patch_embedding": [2, 3, 4]}),
    ("fvfa", {"encoder_heads": 4}),
]


@pytest.fixture(autouse=True)
def rewrite_however_small(monkeypatch):
    monkeypatch.setattr(convolutions, "WORTH_MORE_NODES", 0)
    monkeypatch.setattr(deform, "CHUNK_VALUES", 50_000)
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(found, expected):
    assert found.shape == expected.shape
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize(("kind", "changes"), VARIANTS)
def test_rewritten_networks_compute_the_same(kind, changes):
    network = lively(TINY[kind], **changes)
    x = torch.randn(1, *network.window_shape)
    for target in (Target(False, lanes=8), Target(True, lanes=8), Target(True, bf16=True, lanes=16)):
        assert error(rewrite(network, target)(x), network(x)) < 1e-5


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed, monkeypatch):
    torch.manual_seed(seed)

    def pick(*choices):
        return choices[torch.randint(len(choices), ())]

    monkeypatch.setattr(winograd, "SHALLOW", pick(0, 32))
    inputs, outputs, taps = pick(1, 3, 12, 32), pick(3, 6, 12, 16), pick(1, 3, 5, 7)
    grid, target = (
        [pick(1, 4, 6, 12), pick(1, 5), pick(1, 3, 6, 16)],
        Target(pick(True, True, False), lanes=pick(8, 16)),
    )
    weight, bias = torch.randn(outputs, inputs, taps, taps, taps), torch.randn(outputs)
    x, addend = torch.randn(1, inputs, *grid), torch.randn(1, outputs, *grid)
    expected = F.leaky_relu(F.conv3d(x, weight, bias, padding=taps // 2) + addend, 0.1)
    assert error(Conv(weight, bias, grid, target, 0.1)(x, addend), expected) < 2e-5
    stride = [pick(1, 2, 3) for _ in grid]
    up = nn.ConvTranspose3d(inputs, outputs, taps, stride, taps // 2, [step - 1 for step in stride], bias=False)
    assert error(Upsample(up, grid, target)(x), up(x)) < 2e-5


@pytest.mark.parametrize("kind", ["lhunet", "vfa", "fvfa"])
def test_openvino_computes_the_same(kind, monkeypatch):
    monkeypatch.setattr(winograd, "SHALLOW", 4)
    network = lively(TINY[kind], **({"out_kernel": 5} if kind == "lhunet" else {}))
    x = torch.randn(1, 1, *PATCH)
    assert error(next(OpenVinoEngine.forms(network, (1, *PATCH), bf16=False))(x), network(x)) < 2e-5


@pytest.mark.parametrize("kind", TINY)
def test_the_bf16_form_passes_the_check_under_pytorchs_bf16(kind):
    network = lively(TINY[kind])
    rounded = rewrite(network, Target(True, bf16=True, lanes=16)).bfloat16()
    assert check_agreement(lambda x: rounded(x.bfloat16()), network, torch.randn(1, 1, *PATCH), "half").passed


def test_displacements_far_off_a_long_grid():
    layer, x = DeformConv3d(4), torch.randn(1, 4, 2, 1, 300)
    layer.offsets.bias[::5] = torch.linspace(-400, 400, 17)
    assert error(deform.GatheredDeform(layer, [2, 1, 300], Target(True))(x), layer(x)) < 1e-4


@pytest.mark.parametrize("kind", ["lhunet", "fvfa"])
def test_the_plain_export_takes_any_batch_and_suits_tensorrt(kind, tmp_path):
    network, path, x = lively(TINY[kind]), tmp_path / "network.onnx", torch.randn(3, 1, *PATCH)
    export_onnx(network, (1, *PATCH), path, dynamic_batch=True)
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"image": x.numpy()})
    assert error(torch.from_numpy(scores), network(x)) < 1e-5
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    assert "GridSample" not in {node.op_type for node in graph.node}
    assert 5 <= max(len(value.type.tensor_type.shape.dim) for value in graph.value_info) <= 8


def test_openvino_normalises_a_large_window_of_mostly_air():
    block, grid = ResBlock(1, 4, norm=nn.InstanceNorm3d), [32, 128, 128]
    x = torch.full((1, 1, *grid), -2.3)
    x[..., :9, :9, :9] = torch.randn(9, 9, 9)
    (engine,) = OpenVinoEngine.forms(NormedRes(block, grid, Target(True)), (1, *grid), bf16=False)
    assert error(engine(x), block(x)) < 1e-4
