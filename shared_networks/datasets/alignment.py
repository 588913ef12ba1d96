"""Put a label on its image's grid, or say why it does not belong there."""

import numpy as np

from shared_networks.datasets.case import Case
from shared_networks.errors import InputError
from shared_networks.scans.scan import Scan


def align_label(case: Case, scan: Scan, mask: Scan) -> np.ndarray:
    if not scan.grid.matches(mask.grid):
        raise InputError(
            f"the label {case.label} is {mask.grid}, but the image is {scan.grid}. Export it on the image's grid."
        )
    return mask.voxels[0]
