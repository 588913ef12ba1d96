"""Importing torch and MONAI quickly, since that is most of the time that one small scan takes."""

import gc
import sys
from importlib import import_module

# MONAI takes these up if it can, for ultrasound, 1D signals and plots in notebooks.
_UNUSED_BY_MONAI = ("scipy.signal", "matplotlib.pyplot")


def import_monai() -> None:
    """For a process of our own only: MONAI does without the modules above, and what exists now is never collected."""
    hidden = [name for name in _UNUSED_BY_MONAI if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        import_module("monai.bundle")
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
