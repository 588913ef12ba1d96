"""Small masks with known scores."""

import csv

import nibabel
import numpy as np

SHAPE = (20, 16, 12)
AFFINE = np.diag([1.0, 1.0, 2.0, 1.0])


def cubes(*values, shift=0):
    """A 4×4×4 cube for each value, up to three. Shifted by n along i, a cube has Dice (4 - n) / 4."""
    mask = np.zeros(SHAPE, np.int16)
    for index, value in enumerate(values):
        mask[2 + shift : 6 + shift, 1 + 5 * index : 5 + 5 * index, 3:7] = value
    return mask


def save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, affine).to_filename(path)
    return path


def read_rows(out):
    with (out / "metrics.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def dices(out):
    return {(row["case"], row["label"]): float(row["dice"]) for row in read_rows(out) if row["dice"]}
