"""Light networks for 3D CT and MRI segmentation, and the components of their MONAI bundles."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shared_networks.inference.segmenter import Segmenter
    from shared_networks.nets.lhunet import LHUNet
    from shared_networks.nets.unetrpp import UNETRPP

__version__ = "0.1.0"
__all__ = ["UNETRPP", "LHUNet", "Segmenter"]

# Imported on first use: torch and MONAI take seconds to load, and scoring needs neither.
_HOMES = {"LHUNet": "nets.lhunet", "UNETRPP": "nets.unetrpp", "Segmenter": "inference.segmenter"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
