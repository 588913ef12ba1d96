"""The shipped abdominal weights, on CTs of another centre in full Hounsfield units."""

import pytest

from shared_networks.evaluation import metrics
from tests.commands import leanseg, rows, voxels

# Our values, and TotalSegmentator's, which made the reference. The pancreas is missed on this scan.
ORGANS = {"spleen": (1, 1), "right kidney": (2, 2), "left kidney": (3, 3), "gallbladder": (4, 4)}
ORGANS |= {"liver": (6, 5), "stomach": (7, 6), "aorta": (8, 52)}


def test_seven_organs_agree_with_another_models(shared, tmp_path):
    leanseg("segment", "lhunet_abdomen", shared / "data/abdomen/ct.nii.gz", tmp_path, "--device", "cpu")
    mask, reference = voxels(tmp_path / "ct_seg.nii.gz"), voxels(shared / "data/abdomen/ct_model_labels.nii.gz")
    for name, (ours, theirs) in ORGANS.items():
        assert metrics.dice(mask == ours, reference == theirs) > 0.85, name


def test_organs_out_of_view_raise_no_flag(shared, tmp_path):
    leanseg("segment", "lhunet_abdomen", shared / "data/dicom/ct_abdomen_jpeg2000", tmp_path, "--device", "cpu")
    table = {row["label"]: row for row in rows(tmp_path / "volumes.csv")}
    assert float(table["liver"]["volume_ml"]) == pytest.approx(699, rel=0.1)  # in TotalSegmentator's mask
    assert float(table["left kidney"]["volume_ml"]) == 0 and not table["liver"]["flags"]
