"""Check every distinct shipped network's exports, with no GPU: python -m tools.check_exports [BUNDLE ...] [--monai]

The fp32 and fp16 graphs must agree with PyTorch under onnxruntime, and TensorRT-RTX must build an engine from each.
It needs the test extra, and takes minutes for each network. The test suite does the same for tiny ones.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shared_networks.engines.agreement import Agreement, Precision, check_agreement, seeded_windows
from shared_networks.engines.export.monai_arguments import MAX_BATCH, monai_export_arguments
from shared_networks.engines.export.tensorrt_build import build_plan
from shared_networks.nets.stages import Stage, exported_stages
from tests.tiny import lively
from tools.recipes.networks import NETWORKS

MAX_RANK = 8


def seeded_network(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """A shipped network with weights under which every branch matters, and the shape of its windows."""
    recipe = NETWORKS[name]
    return lively(recipe), (recipe.arguments["in_channels"], *recipe.patch_size)


def exported(bundles: list[str]) -> Iterator[tuple[str, nn.Module, tuple[int, ...]]]:
    """Each bundle's network, and then its stages."""
    for name in bundles:
        network, window_shape = seeded_network(name)
        yield name, network, window_shape
        for stage in exported_stages(network):
            yield f"{name}, stage {stage.output.name}", stage, stage.window_shape


def tensorrt_rtx() -> ModuleType:
    """TensorRT-RTX, to stand in for `tensorrt`: it has TensorRT 11's calls, and builds engines with no GPU."""
    import tensorrt_rtx_libs  # noqa: F401, I001  (loads the libraries that the bindings need)
    import tensorrt_rtx_bindings

    stand_in = module_from_spec(ModuleSpec("tensorrt", None))
    vars(stand_in).update({name: value for name, value in vars(tensorrt_rtx_bindings).items() if name[0] != "_"})
    vars(stand_in)["__version__"] = "11.0.rtx"
    return stand_in


def obstacles(model: Any) -> list[str]:
    """What standard TensorRT would refuse. TensorRT-RTX takes 5D GridSample, so a build alone does not show this."""
    import onnx

    graph = onnx.shape_inference.infer_shapes(model).graph
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    found = [f"{name} has rank {rank}" for name, rank in ranks.items() if rank > MAX_RANK]
    return found + [f"{node.name} is a GridSample" for node in graph.node if node.op_type == "GridSample"]


def under_onnxruntime(model: Any, network: nn.Module, windows: torch.Tensor, precision: Precision) -> Agreement:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    options.enable_cpu_mem_arena = False
    session, name = onnxruntime.InferenceSession(model.SerializeToString(), options), model.graph.input[0].name
    return check_agreement(
        lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0]), network, windows, precision
    )


def monai_graph(network: nn.Module, window_shape: tuple[int, ...]) -> Any:
    """The graph that `trt_export` makes from our arguments: its own ONNX step, called as `convert_to_trt` calls it."""
    from monai.networks.utils import convert_to_onnx

    arguments = monai_export_arguments(window_shape)
    axes = {"input_0": {0: "batchsize"}, "output_0": {0: "batchsize"}}
    inputs = [torch.rand(arguments["input_shape"])]
    return convert_to_onnx(
        network, inputs, ["input_0"], ["output_0"], use_trace=arguments["use_trace"], dynamic_axes=axes
    )


def graphs(network: nn.Module, window_shape: tuple[int, ...], monai: bool) -> Iterator[tuple[str, Any, Precision]]:
    from shared_networks.engines.export.checked import onnx_graph
    from shared_networks.engines.export.half import to_half

    graph = onnx_graph(network, window_shape)
    yield "fp32", graph, "fp32"
    yield "fp16", to_half(graph), "half"
    if monai:
        yield "MONAI's", monai_graph(network, window_shape), "fp32"


def main() -> None:
    distinct = list({recipe.model_dump_json(): name for name, recipe in NETWORKS.items()}.values())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="*", default=distinct, help=f"of {', '.join(NETWORKS)}")
    parser.add_argument("--monai", action="store_true", help="also check the graph of MONAI's trt_export")
    options = parser.parse_args()
    if unknown := set(options.bundles) - set(NETWORKS):
        parser.error(f"there is no bundle {', '.join(unknown)}")
    sys.modules["tensorrt"] = tensorrt_rtx()
    failed = False
    for name, network, window_shape in exported(options.bundles):
        for label, graph, precision in graphs(network, window_shape, options.monai and not isinstance(network, Stage)):
            agreement, found = (
                under_onnxruntime(graph, network, seeded_windows(window_shape), precision),
                obstacles(graph),
            )
            built = f"built an engine of {len(build_plan(graph, MAX_BATCH)) / 2**20:.0f} MiB"
            print(f"{name}, {label} graph: {'; '.join([str(agreement), built, *found])}", flush=True)
            failed |= bool(found) or not agreement.passed
    sys.exit(failed)


if __name__ == "__main__":
    main()
