"""The stated limits on input. Each is checked from headers, before memory is taken."""

import math
from collections.abc import Iterable

from shared_networks.errors import InputError

MAX_VOXELS = 2**31  # as stored (all frames) and after resampling: six whole-body CTs of 512×512×1340
MAX_ARCHIVE_BYTES = 32 * 2**30  # of a zip, unpacked
MAX_ARCHIVE_MEMBERS = 200_000
MAX_DEFLATE_RATIO = 1032  # not our choice: gzip, zlib and zip cannot pack tighter


def check_voxel_count(shape: Iterable[float], what: object) -> None:
    """Refuse a volume of this shape if it is past the limit. `what` opens the message."""
    sizes = [float(size) for size in shape]
    if not math.prod(sizes) <= MAX_VOXELS:
        raise InputError(
            f"{what}: {'×'.join(f'{size:.0f}' for size in sizes)} voxels is past the limit of {MAX_VOXELS:,}. "
            "Check the size and spacing in its header, or crop the scan."
        )


def check_file_can_hold(needed: int, stored: int, what: object, *, deflated: bool) -> None:
    """Refuse a header that claims more bytes of voxels than `stored` bytes could give."""
    if needed > stored * (MAX_DEFLATE_RATIO if deflated else 1):
        raise InputError(
            f"{what}: truncated: the header claims {needed:,} bytes of voxels, "
            f"which its {max(stored, 0):,} stored bytes cannot hold. Copy or export the scan again."
        )
