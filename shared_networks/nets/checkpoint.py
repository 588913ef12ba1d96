"""Reads the tensors out of somebody else's `torch.save` file, without running the code that its pickle names."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from shared_networks.errors import InputError


class _Inert:
    """Stands in for any pickled class or function: it takes whatever pickle gives it, and does nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, *args: Any) -> "_Inert":
        return self

    def __setstate__(self, state: Any) -> None: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def extend(self, items: Any) -> None: ...
    def add(self, item: Any) -> None: ...


class _TensorsOnly(pickle.Unpickler):
    """PyTorch's `weights_only` refuses a whole file over one NumPy scalar or settings object beside the weights."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        # A pickle can set attributes on what it is given, so each of these is made afresh.
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *parts: torch._utils._rebuild_tensor(*parts[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})


_PICKLE = SimpleNamespace(
    __name__="tensors_only", Unpickler=_TensorsOnly, load=lambda file, **options: _TensorsOnly(file, **options).load()
)


def read_checkpoint(path: Path) -> Any:
    """The file's tensors, containers, numbers and text. Every other object becomes an empty placeholder."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give the path of the downloaded checkpoint.")
    try:
        if not _is_torchscript(path):  # which torch.load would hand to a loader that runs code
            with path.open("rb") as file:
                return torch.load(file, map_location="cpu", pickle_module=_PICKLE, weights_only=False)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} cannot be read as a PyTorch checkpoint ({type(error).__name__}). "
            "Unpack it if it is an archive, or download it again."
        ) from error
    raise InputError(f"{path} is a TorchScript program. Give the training checkpoint instead.")


def _is_torchscript(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("constants.pkl") for name in archive.namelist())
