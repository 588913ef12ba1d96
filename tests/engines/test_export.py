"""Exporting to a bundle, and loading from it. No TensorRT engine can run here, so onnxruntime plays its runtime."""

import contextlib
import ctypes
import inspect
import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from monai.bundle import trt_export
from torch import nn

from shared_networks import StreamingInferer
from shared_networks.engines.agreement import seeded_windows
from shared_networks.engines.export import checked as export
from shared_networks.engines.export import tensorrt_engine as trt_engine
from shared_networks.engines.export.checked import export_network
from shared_networks.engines.export.monai_arguments import monai_export_arguments
from shared_networks.engines.export.tensorrt_engine import load_tensorrt_engine
from shared_networks.engines.identity import weights_hash
from shared_networks.errors import InputError
from shared_networks.inference.predicting import plan
from shared_networks.inference.predicting.shared import SharedLevels
from tests.commands import tiny_recipe
from tests.tiny import TINY, lively
from tools.check_exports import tensorrt_rtx

SHAPE, CPU = (1, 4, 6, 8), torch.device("cpu")


def small_network(seed=0, slope=0.1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.LeakyReLU(slope), nn.Conv3d(4, 3, 1)).eval()


class PlayedEngine:
    """TensorRT's engine and context in one, over an ONNX graph. It reads and writes through the given addresses."""

    def __init__(self, plan):
        self.session, self.addresses = onnxruntime.InferenceSession(plan), {}
        self.takes = self.session.get_inputs()[0].shape[1:]
        self.gives = self.session.run(None, {"image": np.zeros([1, *self.takes], np.float32)})[0].shape[1:]

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return ("image", "scores")[index]

    def get_tensor_profile_shape(self, name, profile):
        return [(batch, *self.takes) for batch in (1, 2, 4)]

    def set_input_shape(self, name, shape):
        self.shapes = {name: shape, "scores": (shape[0], *self.gives)}
        return shape[0] <= 4 and list(shape[1:]) == self.takes

    def get_tensor_shape(self, name):
        return self.shapes[name]

    def set_tensor_address(self, name, address):
        self.addresses[name] = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))

    def execute_async_v3(self, stream):
        image, scores = (np.ctypeslib.as_array(self.addresses[name], shape) for name, shape in self.shapes.items())
        scores[:] = self.session.run(None, {"image": image})[0]
        return True


@pytest.fixture
def machine(monkeypatch):
    """A pretended GPU, on which TensorRT-RTX really builds, and the graph then stands in for what it built."""
    pytest.importorskip("tensorrt_rtx_libs")
    trt, build = tensorrt_rtx(), export.build_plan
    trt.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=PlayedEngine)
    state, stream = SimpleNamespace(gpu="GPU one", trt=trt), SimpleNamespace(wait_stream=id, cuda_stream=0)
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(export, "build_plan", lambda graph, batch: build(graph, batch) and graph.SerializeToString())
    for module in (export, trt_engine):
        monkeypatch.setattr(module, "gpu_name", lambda device: state.gpu)
        pretended = SimpleNamespace(device=contextlib.nullcontext, Stream=lambda: stream, current_stream=lambda: stream)
        monkeypatch.setattr(module, "torch", SimpleNamespace(**vars(torch) | {"cuda": pretended}))
    return state


@pytest.fixture
def bundle(machine, tmp_path):
    root = tmp_path / "my bundle"
    export_network(small_network(), SHAPE, root, "tensorrt", device=CPU)
    return root


def assert_refused(bundle, cause, network=None, shape=SHAPE):
    with pytest.raises(InputError, match=cause) as error:
        load_tensorrt_engine(network or small_network(), shape, CPU, bundle)
    assert f"leanseg export '{bundle}' --to tensorrt" in str(error.value)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_onnx_export_and_its_record(tmp_path, precision):
    network, windows = small_network(), seeded_windows(SHAPE, 3)
    path = export_network(network, SHAPE, tmp_path, "onnx", precision)
    assert path == tmp_path / "models/model.onnx"
    scores = onnxruntime.InferenceSession(path).run(None, {"image": windows.numpy()})[0]
    np.testing.assert_allclose(scores, network(windows).detach(), atol={"fp16": 3e-3, "fp32": 1e-5}[precision])
    wanted = {"fp16": onnx.TensorProto.FLOAT16, "fp32": onnx.TensorProto.FLOAT}[precision]
    assert {tensor.data_type for tensor in onnx.load(path).graph.initializer} == {wanted}
    record = json.loads((tmp_path / "models/model.onnx.json").read_text())
    assert (record["format_version"], record["weights_hash"], record["gpu"]) == (1, weights_hash(network), None)


def test_onnx_export_needs_no_extra_and_loads_no_telemetry(tmp_path):
    code = f"""
import sys, torch
sys.modules["onnxruntime"] = sys.modules["tensorrt"] = None
from shared_networks.engines.export.checked import export_network
export_network(torch.nn.Conv3d(1, 2, 1), (1, 2, 2, 2), {str(tmp_path)!r}, "onnx")
assert not any(module for name, module in sys.modules.items() if name.startswith("openvino_telemetry"))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_export_that_disagrees_leaves_the_last_one(tmp_path, monkeypatch):
    export_network(small_network(), SHAPE, tmp_path, "onnx")
    before = {path: path.read_bytes() for path in (tmp_path / "models").iterdir()}
    monkeypatch.setattr(export, "to_half", lambda graph: export.onnx_graph(small_network(2), SHAPE))
    with pytest.raises(InputError, match=r"was not written.*disagrees.*--precision fp32"):
        export_network(small_network(1), SHAPE, tmp_path, "onnx")
    assert {path: path.read_bytes() for path in (tmp_path / "models").iterdir()} == before


@pytest.mark.parametrize("wrong", [{"to": "trt"}, {"precision": "int8"}, {"max_batch": 0}])
def test_bad_options_are_named(tmp_path, wrong):
    with pytest.raises(InputError, match=f"^{next(iter(wrong))} is"):
        export_network(small_network(), SHAPE, tmp_path, **{"to": "onnx"} | wrong)


def test_the_engine_runs_any_batch_in_any_layout(bundle):
    engine = load_tensorrt_engine(small_network(), SHAPE, CPU, bundle)
    assert (engine.name, engine.batch_size) == ("TensorRT 11.0.rtx, fp16", 4)
    for count in (4, 1):
        windows = torch.randn(count, *SHAPE[::-1]).permute(0, 4, 3, 2, 1)
        torch.testing.assert_close(engine(windows), small_network()(windows).detach(), atol=3e-3, rtol=0)
    with pytest.raises(InputError, match="overflowed"):
        engine(torch.full((1, *SHAPE), float("inf")))


def test_tensorrt_runs_the_fine_levels_once_where_its_stages_are_current_and_fit(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "LEAST_WORK", 0)
    network = lively(TINY["lhunet"], patch_size=(8, 32, 32), attention="C")
    export_network(network, network.window_shape, tmp_path, "tensorrt", "fp32", device=CPU)

    def scores(image, engine, **options):
        inferer = StreamingInferer(tiny_recipe().task, (8, 32, 32), engine=engine, bundle_root=tmp_path, **options)
        with mock.patch.object(SharedLevels, "__call__", autospec=True, side_effect=SharedLevels.__call__) as shared:
            return inferer(image, network), shared.called

    def assert_runs(image, shares):
        found, shared = scores(image, "tensorrt")
        assert shared == shares
        torch.testing.assert_close(found, scores(image, "plain", whole_windows=not shares)[0], atol=1e-3, rtol=1e-3)

    thin, thick = torch.randn(1, 1, 8, 80, 64), torch.randn(1, 1, 16, 64, 48)
    assert_runs(thin, shares=True)
    assert_runs(thick, shares=False)  # its halos need thicker tiles than the engines take
    (tmp_path / "models/stages/out.plan").unlink()
    assert_runs(thin, shares=False)


def test_stale_engines_are_refused(bundle, machine):
    assert_refused(bundle, "built for weights", small_network(seed=1))
    assert_refused(bundle, "built for windows of shape", shape=(1, 8, 8, 8))
    assert_refused(bundle, "disagrees", small_network(slope=0.9))
    machine.gpu = "GPU two"
    assert_refused(bundle, "GPU one, not GPU two")
    machine.trt.__version__ = "12.0"
    assert_refused(bundle, r"TensorRT 11\.0\.rtx, not 12\.0")


def test_damaged_and_missing_engines_are_refused(bundle):
    plan, record = bundle / "models/model.plan", bundle / "models/model.plan.json"
    plan.write_bytes(plan.read_bytes()[:-1])
    assert_refused(bundle, "not the file")
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert_refused(bundle, "another version")
    record.unlink()
    assert_refused(bundle, "is missing")
    plan.unlink()
    assert_refused(bundle, "has no TensorRT engine")


def test_without_tensorrt_the_error_says_what_to_install(bundle, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(InputError, match=r"pip install 'tensorrt>=10'"):
        load_tensorrt_engine(small_network(), SHAPE, CPU, bundle)
    with pytest.raises(InputError, match=r"pip install 'tensorrt>=10'"):
        export_network(small_network(), SHAPE, bundle, "tensorrt")


def test_without_a_gpu_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "import_tensorrt", lambda: SimpleNamespace(__version__="10.0"))
    with pytest.raises(InputError, match="needs an NVIDIA GPU"):
        export_network(small_network(), SHAPE, tmp_path, "tensorrt", device=CPU)


@pytest.mark.filterwarnings("ignore")
def test_monais_engine_is_judged_by_its_scores(bundle, monkeypatch, caplog):
    script = bundle / "models/model_trt.ts"
    torch.jit.save(torch.jit.script(small_network(1)), script)
    monkeypatch.setitem(sys.modules, "torch_tensorrt", None)
    assert_refused(bundle, "monai-trt extra", small_network(1))
    monkeypatch.setitem(sys.modules, "torch_tensorrt", SimpleNamespace())
    assert "MONAI" in load_tensorrt_engine(small_network(1), SHAPE, CPU, bundle).name
    assert "model.plan cannot be used" in caplog.text
    assert_refused(bundle, r"model_trt\.ts cannot be used: it disagrees", small_network(2))
    (weights := bundle / "models/model.pt").touch()
    os.utime(weights, (script.stat().st_mtime + 1,) * 2)
    assert_refused(bundle, r"older than model\.pt", small_network(1))
    script.write_bytes(b"not an archive")
    assert_refused(bundle, "damaged", small_network(1))


@pytest.mark.filterwarnings("ignore")
def test_monai_takes_our_arguments_and_its_engine_is_tied_to_the_weights(tmp_path, monkeypatch, machine):
    """All of `trt_export` but the conversion, which needs a GPU."""
    arguments, seen = monai_export_arguments(SHAPE), {}
    # Any other would be taken, without a word, for a value of the config.
    assert set(arguments) - set(inspect.signature(trt_export).parameters) == {arguments["net_id"]}
    network = {"_target_": "torch.nn.Conv3d", "in_channels": 1, "out_channels": 3, "kernel_size": 1}
    monkeypatch.chdir(tmp_path)
    for folder in ("configs", "models"):
        (tmp_path / folder).mkdir()
    for name, content in {"export_trt": arguments, "inference": {"network_def": network}, "metadata": {}}.items():
        (tmp_path / f"configs/{name}.json").write_text(json.dumps(content))
    trained = nn.Conv3d(1, 3, 1)
    torch.save(trained.state_dict(), "models/model.pt")
    monkeypatch.setattr(
        "monai.bundle.scripts.convert_to_trt", lambda model, **options: seen.update(options) or torch.jit.script(model)
    )
    trt_export(args_file="configs/export_trt.json")
    assert weights_hash(torch.jit.load(tmp_path / "models/model_trt.ts")) == weights_hash(trained)
    assert (seen["input_shape"], seen["dynamic_batchsize"], seen["use_onnx"]) == ([2, *SHAPE], [1, 4, 4], True)

    monkeypatch.setitem(sys.modules, "torch_tensorrt", SimpleNamespace())
    assert "MONAI" in load_tensorrt_engine(trained, SHAPE, CPU, tmp_path).name
    trained.weight.data *= 1.001
    with pytest.raises(InputError, match="built for weights with the hash"):
        load_tensorrt_engine(trained, SHAPE, CPU, tmp_path)
