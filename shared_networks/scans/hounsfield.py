"""Telling a CT in Hounsfield units by its values, for files that state no modality."""

import numpy as np

_SAMPLED_VOXELS = 200_000


def sample_of(frame: np.ndarray) -> np.ndarray:
    step = max(1, int((frame.size / _SAMPLED_VOXELS) ** (1 / 3)))
    return frame[::step, ::step, ::step].astype(np.float32).ravel()


def in_hounsfield_units(values: np.ndarray) -> bool:
    """There is air, or else this is a crop or a window that is mostly fat and soft tissue, at their usual values."""
    fat, soft = (((values > low) & (values < high)).mean() for low, high in ((-200, -25), (25, 200)))
    return shows_ct_air(values) or bool(fat > 0.02 and soft > 0.1 and (np.abs(values) < 300).mean() > 0.7)


def shows_ct_air(values: np.ndarray) -> bool:
    air, between = (((values >= low) & (values < low + 200)).mean() for low in (-1050, -600))
    return bool(air > 0.01 and air > 1.5 * between)
