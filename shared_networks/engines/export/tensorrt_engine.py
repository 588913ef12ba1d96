"""Run the TensorRT engine in a bundle's `models/`, from our export or from MONAI's. Never falls back to PyTorch."""

import logging
import shlex
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from shared_networks.engines.agreement import Precision, check_agreement, seeded_windows
from shared_networks.engines.cuda.engines import PlainEngine
from shared_networks.engines.export.monai_arguments import MAX_BATCH, MONAI_COMMAND, MONAI_ENGINE
from shared_networks.engines.export.record import ExportRecord, gpu_name, plan_file, record_path
from shared_networks.engines.export.stamp import stamped_hash
from shared_networks.engines.export.tensorrt_build import import_tensorrt, tensorrt_logger
from shared_networks.engines.identity import weights_hash
from shared_networks.errors import InputError
from shared_networks.files import file_sha256
from shared_networks.nets.stages import Stage, exported_stages

log = logging.getLogger(__name__)


class UnusableEngine(InputError):
    """An engine that exporting again would put right."""


class PlanEngine:
    """Runs an engine from `trt_build.build_plan` on PyTorch's tensors."""

    def __init__(self, plan: bytes, precision: str, device: torch.device) -> None:
        trt = import_tensorrt()
        self.name = f"TensorRT {trt.__version__}, {precision}"
        with torch.cuda.device(device):
            self._runtime = trt.Runtime(tensorrt_logger())  # must outlive the engine
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise UnusableEngine("TensorRT cannot load it")
            self._context = self._engine.create_execution_context()
            if self._context is None:
                raise InputError("The GPU has too little free memory for the TensorRT engine. Free some.")
            self._stream = torch.cuda.Stream()  # on the default stream, TensorRT adds waits of its own
        self._input, self._output = self._engine.get_tensor_name(0), self._engine.get_tensor_name(1)
        self.batch_size: int = self._engine.get_tensor_profile_shape(self._input, 0)[2][0]

    def __call__(self, windows: Tensor) -> Tensor:
        windows, context = windows.float().contiguous(), self._context
        if not context.set_input_shape(self._input, tuple(windows.shape)):
            raise ValueError(f"the TensorRT engine cannot take windows of shape {tuple(windows.shape)}")
        scores = windows.new_empty(tuple(context.get_tensor_shape(self._output)))
        context.set_tensor_address(self._input, windows.data_ptr())
        context.set_tensor_address(self._output, scores.data_ptr())
        with torch.cuda.device(windows.device):
            self._stream.wait_stream(torch.cuda.current_stream())
            if not context.execute_async_v3(self._stream.cuda_stream):
                raise RuntimeError("TensorRT failed to run the engine; its messages above say why")
            torch.cuda.current_stream().wait_stream(self._stream)
        return _finite(scores)


class ScriptEngine:
    """Runs the TorchScript file in which MONAI's `trt_export` wraps an engine."""

    name = "TensorRT, from MONAI's export"
    batch_size = MAX_BATCH

    def __init__(self, path: Path, device: torch.device) -> None:
        try:
            import_module("torch_tensorrt")  # defines the class that the file holds
        except Exception as error:  # it raises a bare Exception when TensorRT is missing
            raise UnusableEngine(f"it needs torch-tensorrt, from leanseg's monai-trt extra ({error})") from error
        self._module = torch.jit.load(path, map_location=device)

    @torch.no_grad()
    def __call__(self, windows: Tensor) -> Tensor:
        return _finite(self._module(windows.float().contiguous()))


def _finite(scores: Tensor) -> Tensor:
    if not scores.sum(dtype=torch.float32).isfinite():
        raise InputError("The TensorRT engine overflowed. Export it again with --precision fp32.")
    return scores


def load_tensorrt_engine(
    network: nn.Module, window_shape: Sequence[int], device: torch.device, bundle_root: Path | str | None
) -> PlanEngine | ScriptEngine:
    """The bundle's engine for these weights, checked against PyTorch. Ours comes first if both exports are usable."""
    if bundle_root is None:
        raise InputError("A TensorRT engine is kept in a bundle, but no bundle_root was given.")
    root, problems = Path(bundle_root), []
    for name in [plan_file(network), *([] if isinstance(network, Stage) else [MONAI_ENGINE])]:
        load = _load_script if name == MONAI_ENGINE else _load_plan
        if (root / name).is_file():
            try:
                engine = load(root / name, network, tuple(window_shape), device)
            except UnusableEngine as error:
                problems.append(f"{root / name} cannot be used: {error}.")
                continue
            for problem in problems:
                log.warning(problem)
            return engine
    raise InputError(
        f"{' '.join(problems) or f'{root} has no TensorRT engine.'} "
        f"Run: leanseg export {shlex.quote(str(root))} --to tensorrt (or, in that folder: {MONAI_COMMAND})"
    )


def has_stage_engines(network: nn.Module, device: torch.device, bundle_root: Path | str | None) -> bool:
    """Whether the fine levels can run once. MONAI's export holds only the whole network."""
    stages = exported_stages(network)
    if bundle_root is None or not stages:
        return False
    try:
        for stage in stages:
            _checked_record(Path(bundle_root, plan_file(stage)), stage, stage.window_shape, device)
    except UnusableEngine:
        log.info("Running whole windows. `leanseg export --to tensorrt` adds engines that run the fine levels once.")
        return False
    return True


def _checked_record(
    path: Path, network: nn.Module, window_shape: tuple[int, ...], device: torch.device
) -> ExportRecord:
    try:
        record = ExportRecord.model_validate_json(record_path(path).read_bytes())
    except (FileNotFoundError, ValidationError) as error:
        raise UnusableEngine(f"{record_path(path).name} is missing, damaged or of another version") from error
    if not path.is_file() or record.file_sha256 != file_sha256(path):
        raise UnusableEngine(f"it is not the file that {record_path(path).name} describes")
    for fact, then, now in (
        ("weights with the hash", record.weights_hash[:16], weights_hash(network)[:16]),
        ("windows of shape", record.window_shape, window_shape),
        ("TensorRT", record.versions.get("tensorrt"), import_tensorrt().__version__),
        ("the GPU", record.gpu, gpu_name(device)),
    ):
        if then != now:
            raise UnusableEngine(f"it was built for {fact} {then}, not {now}")
    return record


def _load_plan(path: Path, network: nn.Module, window_shape: tuple[int, ...], device: torch.device) -> PlanEngine:
    record = _checked_record(path, network, window_shape, device)
    engine = PlanEngine(path.read_bytes(), record.precision, device)
    # The same weights can mean another network, if an argument such as the head layout has changed.
    _check(engine, network, window_shape, device, record.precision)
    return engine


def _load_script(path: Path, network: nn.Module, window_shape: tuple[int, ...], device: torch.device) -> ScriptEngine:
    gpu_name(device)
    try:
        engine = ScriptEngine(path, device)
        _check_weights(path, network)
        _check(engine, network, window_shape, device, "fp16")  # MONAI's builder allows TF32 even in fp32
    except RuntimeError as error:
        raise UnusableEngine(f"it is damaged, or for another GPU, TensorRT or window ({error})") from error
    return engine


def _check_weights(path: Path, network: nn.Module) -> None:
    """Scores alone cannot tell: those of slightly older weights are within the tolerance."""
    then, now, weights = stamped_hash(path), weights_hash(network), path.with_name("model.pt")
    if then is not None and then != now:
        raise UnusableEngine(f"it was built for weights with the hash {then[:16]}, not {now[:16]}")
    # An export_trt.json from before the hash was recorded.
    if then is None and weights.exists() and weights.stat().st_mtime_ns > path.stat().st_mtime_ns:
        raise UnusableEngine(f"it is older than {weights.name}, and does not say which weights it was built for")


def _check(
    engine: PlanEngine | ScriptEngine,
    network: nn.Module,
    window_shape: tuple[int, ...],
    device: torch.device,
    precision: Precision,
) -> None:
    windows = seeded_windows(window_shape, 2).to(device)
    agreement = check_agreement(engine, PlainEngine(network, device), windows, precision)
    if not agreement.passed:
        raise UnusableEngine(f"it {agreement}, so it is for other weights or another network")
    log.info("%s %s", engine.name, agreement)
