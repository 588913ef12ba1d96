"""Segmenting one site: a first crop where the template puts it, then a second around what that one showed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from shared_networks.inference.locating.registration import Fit
from shared_networks.inference.locating.volume import Volume, centred, points_of
from shared_networks.recipe import Search, Site, Task
from shared_networks.scans.geometry.boxes import touched_faces
from shared_networks.scans.geometry.components import strays
from shared_networks.scans.geometry.orientation import directions
from shared_networks.scans.geometry.placement import scale_channels
from shared_networks.scans.guards import FLAGGED_STRAYS

GROWTH = 1.25  # of a crop whose mask touches its edge
FLAGGED_AGREEMENT = 0.75  # the Dice between the two crops' masks
FLAGGED_OUTSIDE = 0.05  # the share of a crop that lies beyond the scan
_TAIL = 0.005

Predict = Callable[[torch.Tensor], np.ndarray]  # from channels (C, z, y, x) to probabilities (classes, z, y, x)


@dataclass(frozen=True, eq=False)
class Crop:
    """What the network made of a crop. A site holds one connected object, so all else has become background."""

    shares: np.ndarray  # (classes, z, y, x)
    affine: np.ndarray
    stray_share: float

    @classmethod
    def of(cls, shares: np.ndarray, affine: np.ndarray) -> "Crop":
        found, dropped = shares.argmax(0) > 0, np.zeros(shares.shape[1:], bool)
        box, dropped_in_box, stray_share = strays(found, True)
        dropped[box] = dropped_in_box
        near = ndimage.binary_dilation(found & ~dropped, np.ones((3, 3, 3))) & ~dropped  # these shape its surface
        shares = shares * near
        shares[0] += ~near
        return cls(shares, affine, stray_share)

    @cached_property
    def found(self) -> np.ndarray:
        return self.shares.argmax(0) > 0

    @property
    def middle_mm(self) -> np.ndarray:
        """Of the box around nearly all of the object. Unlike a mask's box, it does not jump with one voxel."""
        mass, middle = 1 - self.shares[0], []
        for others in ((1, 2), (0, 2), (0, 1)):
            passed = np.cumsum([0, *mass.sum(others)]) / mass.sum()
            middle.append(np.interp((_TAIL, 1 - _TAIL), passed, np.arange(len(passed)) - 0.5).mean())
        return apply_affine(self.affine, middle)

    def found_at(self, points_mm: np.ndarray) -> np.ndarray:
        return self.shares_at(points_mm).sum(0) > 0.5

    def shares_at(self, points_mm: np.ndarray) -> np.ndarray:
        """(classes but the background, ...), and nothing beyond the crop."""
        volumes = [Volume(share, self.affine) for share in self.shares[1:]]
        held = volumes[0].holds(points_mm)
        shares, inside = np.zeros((len(volumes), *held.shape), np.float32), points_mm[held]
        shares[:, held] = [volume.at(inside) for volume in volumes]
        return shares


def segment_site(
    site: Site, search: Search, channels: list[Volume], fit: Fit, task: Task, predict: Predict
) -> tuple[Crop, list[str]]:
    """Returns the last crop, and its flags. The template shows the first of the channels."""
    name, centre_mm, size = site.name, apply_affine(fit.affine, site.centre_mm), np.array(search.crop_size)
    axes_mm = fit.rotation @ directions(task.axes).T * task.spacing_mm

    def look(size: np.ndarray, last: Crop | None = None) -> Crop:
        last = last if last and last.found.any() else None
        affine = centred(axes_mm, size, last.middle_mm if last else centre_mm)
        parts = [channel.resampled(affine, size) for channel in channels]
        if task.modality == "MR":
            parts[0] = fit.shading.removed(parts[0])
        image = torch.from_numpy(np.stack([part.voxels for part in parts]))
        scale_channels(image, task.intensity, (image.abs() > 1e-3 * image.abs().max()).any(0))
        if last:
            smooth = ndimage.gaussian_filter(image.numpy(), search.smoothing, mode="nearest", axes=(1, 2, 3))
            image = torch.from_numpy(smooth)
            if search.levels:
                _set_levels(image[0].numpy(), last.found_at(points_of(size, affine)), search.levels)
        return Crop.of(predict(image), affine)

    first = look(size)
    crop = look(size, first)
    if touched_faces(crop.found):
        larger = look(np.ceil(size * GROWTH).astype(int), crop)
        crop = crop if touched_faces(larger.found) else larger

    found, places = crop.found, points_of(crop.shares.shape[1:], crop.affine)
    earlier, outside = first.found_at(places), 1 - channels[0].holds(places).mean()
    agreement = 2 * (found & earlier).sum() / max(1, found.sum() + earlier.sum())
    doubts = {
        f"{outside:.0%} of the {name} crop lies beyond the scan. Check that nothing is cut off.": (
            outside > FLAGGED_OUTSIDE
        ),
        f"The {name} mask touches the edge of its crop, so its volume may be too small.": touched_faces(found),
        f"Keeping one part of the {name} mask removed {crop.stray_share:.0%} of it. Check its outline.": (
            crop.stray_share > FLAGGED_STRAYS
        ),
        f"Two crops gave unlike {name} masks (Dice {agreement:.2f}). Check its outline.": agreement < FLAGGED_AGREEMENT,
    }
    return crop, [flag for flag, holds in doubts.items() if holds] if found.any() else [f"The {name} mask is empty."]


def levels_of(image: np.ndarray, found: np.ndarray) -> tuple[float, float, float]:
    """The least value, the object's median, and the 90th percentile within 6 voxels of the object."""
    near = image[ndimage.binary_dilation(found, iterations=6)]
    return float(image.min()), float(np.median(image[found])), float(np.quantile(near, 0.9))


def _set_levels(image: np.ndarray, found: np.ndarray, wanted: tuple[float, float, float]) -> None:
    """In place. A crop's own mean and deviation move with the fluid and background in it, and the mask with them."""
    _, own, bright = levels_of(image, found) if found.any() else (0, 0, 0)
    if bright > own:
        scaled = (image - own) / (bright - own) * (wanted[2] - wanted[1]) + wanted[1]
        image[...] = scaled.clip(wanted[0])  # or weak contrast would make the background darker than any in training
