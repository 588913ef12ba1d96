"""Named scoring conventions: ours, and those behind the papers' tables."""

from dataclasses import dataclass
from typing import Literal

from shared_networks.errors import InputError


@dataclass(frozen=True)
class Protocol:
    """The choices on which published scores differ. None as a value leaves that score out of the means."""

    name: str
    statement: str
    unit: Literal["mm", "voxels"] = "mm"
    hd95_pooled: bool = False  # one percentile of both directions' distances, not the larger of two percentiles
    asd_one_way: bool = False  # from prediction to reference only
    dice_pooled: bool = False  # over all voxels of all cases, not by case
    one_empty_distance: Literal["diagonal", "zero"] | None = "diagonal"
    both_empty_perfect: bool = False


LEANSEG = Protocol(
    "leanseg",
    "Distances are in millimetres. A missed or falsely predicted structure has Dice 0 and the image's diagonal as its "
    "distance. A structure that is in neither mask is left out of the means.",
)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        LEANSEG,
        Protocol(
            "nnformer",
            "As published for Synapse, ACDC and MSD. Distances are in voxels, not millimetres. A missed structure gets "
            "the best distance, 0, and one that is in neither mask gets Dice 1.",
            unit="voxels",
            hd95_pooled=True,
            one_empty_distance="zero",
            both_empty_perfect=True,
        ),
        Protocol(
            "mcf",
            "As published for LA and Pancreas. Distances are in voxels, not millimetres, and ASD runs only from "
            "prediction to reference. An empty prediction gets the best distance, 0. The published scores are on scans "
            "cropped around the reference, so scores on whole scans are not comparable.",
            unit="voxels",
            hd95_pooled=True,
            asd_one_way=True,
            one_empty_distance="zero",
        ),
        Protocol(
            "brats2018",
            "As published for BraTS 2018. Dice is pooled over all voxels of all cases, which favours large tumours. "
            "Distances are in voxels, and are left out where either mask is empty.",
            unit="voxels",
            dice_pooled=True,
            one_empty_distance=None,
        ),
    )
}


def protocol_named(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise InputError(f"There is no scoring protocol {name!r}. Choose one of {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]
