"""Export a network to ONNX or TensorRT. Only what agrees with plain PyTorch is kept."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from shared_networks.engines.agreement import check_agreement, seeded_windows
from shared_networks.engines.copies import inference_copy
from shared_networks.engines.cpu.engines import openvino
from shared_networks.engines.cuda.engines import PlainEngine
from shared_networks.engines.export.half import to_half
from shared_networks.engines.export.monai_arguments import MAX_BATCH
from shared_networks.engines.export.onnx_graph import export_onnx
from shared_networks.engines.export.record import ONNX_FILE, ExportRecord, gpu_name, plan_file, record_path
from shared_networks.engines.export.rounding import with_fp16_rounding
from shared_networks.engines.export.tensorrt_build import build_plan, import_tensorrt
from shared_networks.engines.export.tensorrt_engine import PlanEngine
from shared_networks.engines.identity import weights_hash
from shared_networks.errors import InputError
from shared_networks.files import atomic, write_json
from shared_networks.nets.arguments import check_choice, whole_numbers
from shared_networks.nets.stages import exported_stages
from shared_networks.nets.voxel_attention import PositionBias

log = logging.getLogger(__name__)

_ABOUT = (
    "Made by leanseg. Maps prepared windows (batch, channels, z, y, x) to logits (batch, labels, z, y, x). The "
    "metadata's values are JSON. Turn a scan to `axes`, resample it to `spacing_mm`, scale it by `intensity`, and "
    "blend overlapping windows as `window` says. Output channel n stands for `labels`[n]."
)


class _Table(nn.Module):
    """Stands in for the last layer of a position bias's MLP, whose result depends on the weights alone."""

    def __init__(self, bias: PositionBias) -> None:
        super().__init__()
        results: list[Tensor] = []
        with bias.out.register_forward_hook(lambda _layer, _inputs, result: results.append(result)):
            bias()
        self.weight = nn.Parameter(results[0], requires_grad=False)

    def forward(self, _: Tensor) -> Tensor:
        return self.weight


def onnx_graph(network: nn.Module, window_shape: Sequence[int]) -> onnx.ModelProto:
    """The fp32 graph, for any number of windows."""
    network = inference_copy(network, torch.device("cpu"))
    for module in list(network.modules()):
        if isinstance(module, PositionBias):  # TensorRT would store its hidden layer: gigabytes, for FVFA
            module.add_module("out", _Table(module))
    with TemporaryDirectory() as folder:
        export_onnx(network, window_shape, Path(folder) / "graph.onnx", dynamic_batch=True)
        return onnx.load(Path(folder) / "graph.onnx")


def export_network(
    network: nn.Module,
    window_shape: Sequence[int],
    bundle_root: Path | str,
    to: str,
    precision: str = "fp16",
    *,
    max_batch: int = MAX_BATCH,
    device: torch.device | str = "cuda",
    facts: Mapping[str, Any] | None = None,
) -> Path:
    """Write `models/model.onnx` or `models/model.plan` and its record, for windows of (C, z, y, x).

    `to` is "onnx" or "tensorrt", and `precision` is "fp16" or "fp32". `max_batch` and `device` concern TensorRT alone.
    `facts` go into the ONNX file's metadata. An earlier export is replaced only by one that passes.
    For TensorRT, each stage of an LHU-Net gets an engine too, in `models/stages/`.
    """
    check_choice("to", to, ("onnx", "tensorrt"))
    check_choice("precision", precision, ("fp16", "fp32"))
    whole_numbers("max_batch", max_batch, 1)
    for_gpu = to == "tensorrt"
    device = torch.device(device if for_gpu else "cpu")
    versions = {"torch": str(torch.__version__), "onnx": onnx.__version__}
    versions |= {"tensorrt": import_tensorrt().__version__} if for_gpu else {}
    gpu = gpu_name(device) if for_gpu else None
    path = Path(bundle_root) / (plan_file(network) if for_gpu else ONNX_FILE)

    graph = onnx_graph(network, window_shape)
    graph = to_half(graph) if precision == "fp16" else graph
    engine: Callable[[Tensor], Tensor]
    if for_gpu:
        log.info("Building a TensorRT engine for the %s, which can take minutes", gpu)
        with torch.cuda.device(device):
            content = build_plan(graph, max_batch)
        engine = PlanEngine(content, precision, device)
    else:
        described = {**(facts or {}), "weights_hash": weights_hash(network), "precision": precision}
        onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in described.items()})
        graph.doc_string = _ABOUT
        content = graph.SerializeToString()
        engine = on_the_cpu(with_fp16_rounding(graph) if precision == "fp16" else graph)

    windows = seeded_windows(tuple(window_shape), 2).to(device)  # traced with one, so two try the batch axis
    agreement = check_agreement(
        engine, PlainEngine(network, device), windows, "fp16" if precision == "fp16" else "fp32"
    )
    if not agreement.passed:
        remedy = "Try --precision fp32." if precision == "fp16" else "Use configs/inference.json."
        raise InputError(f"{path} was not written, as the export {agreement}. {remedy}")

    record = ExportRecord.model_validate(
        {
            "file_sha256": hashlib.sha256(content).hexdigest(),
            "weights_hash": weights_hash(network),
            "window_shape": window_shape,
            "precision": precision,
            "max_batch": max_batch if for_gpu else None,
            "versions": versions,
            "gpu": gpu,
            "agreement": str(agreement),
        }
    )
    with atomic(path) as scratch:
        scratch.write_bytes(content)
    write_json(record_path(path), record.model_dump())
    log.info("Wrote %s (%s), which %s", path, precision, agreement)
    for stage in exported_stages(network) if for_gpu else ():
        export_network(stage, stage.window_shape, bundle_root, to, precision, max_batch=max_batch, device=device)
    return path


def on_the_cpu(graph: onnx.ModelProto) -> Callable[[Tensor], Tensor]:
    settings = {"INFERENCE_PRECISION_HINT": "f32"}  # or a CPU's own bf16 rounding would count against the graph
    core = openvino().Core()
    compiled = core.compile_model(core.read_model(graph.SerializeToString()), "CPU", settings)
    return lambda windows: torch.from_numpy(compiled(windows.numpy())[0])
