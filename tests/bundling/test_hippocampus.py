"""The shipped weights, on real scans."""

import itertools
import json
import shutil
import sys

import nibabel as nib
import numpy as np
import pytest

from shared_networks import InputError, Segmenter
from shared_networks.bundling.locate import SHIPPED
from shared_networks.evaluation.metrics import dice
from tests.commands import ROOT, leanseg, monai_run, rows, shell, voxels
from tests.folders import blobs, save

BUNDLE = SHIPPED / "lhunet_hippocampus"
SCAN = ROOT / "tools/demo/icbm152_right_hippocampus.nii.gz"


def test_a_crop_gets_its_hippocampus_and_no_flag(tmp_path):
    leanseg("segment", BUNDLE, SCAN, tmp_path)
    assert all(1 < float(row["volume_ml"]) < 3.5 and not row["flags"] for row in rows(tmp_path / "volumes.csv"))
    mask = voxels(tmp_path / "icbm152_right_hippocampus_seg.nii.gz")
    assert np.argwhere(mask == 1)[:, 1].mean() > np.argwhere(mask == 2)[:, 1].mean() + 10


def test_a_crop_that_cuts_the_hippocampus_is_flagged(tmp_path):
    head, segmenter = nib.load(SCAN.with_name("icbm152.nii.gz")), Segmenter(BUNDLE, mirror=False)
    for edge, shift in (("front", (0, -13, 0)), ("lower", (0, 0, 13)), ("left", (13, 0, 0))):
        first = np.add((106, 86, 38), shift)
        nib.save(head.slicer[*map(slice, first, first + np.array((36, 50, 44)))], tmp_path / "crop.nii")
        assert any("touches" in flag and edge in flag for flag in segmenter(tmp_path / "crop.nii").flags), edge


def test_all_48_orientations_give_the_same_anatomy_on_their_own_grids(tmp_path):
    segmenter, scan = Segmenter(BUNDLE, engine="openvino", mirror=False, overlap=0), nib.load(SCAN)
    expected = nib.Nifti1Image(segmenter(SCAN).mask, scan.affine)
    for order, signs in itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)):
        turn = np.column_stack([order, signs])
        nib.save(scan.as_reoriented(turn), tmp_path / "turned.nii")
        segmenter(tmp_path / "turned.nii").save(tmp_path / "mask.nii.gz", overwrite=True)
        mask, wanted = nib.load(tmp_path / "mask.nii.gz"), expected.as_reoriented(turn)
        np.testing.assert_array_equal(mask.dataobj, wanted.dataobj)
        np.testing.assert_allclose(mask.affine, wanted.affine)


def test_a_whole_head_is_refused(tmp_path):
    head = save(tmp_path / "head.nii.gz", blobs("head", (80, 96, 80))[0], np.diag([2.0, 2, 2, 1]))
    with pytest.raises(InputError, match=r"Crop it.*lhunet_hippocampus_head"):
        Segmenter(BUNDLE)(head)


def test_held_out_dice_on_the_default_engine_and_the_plain_path(shared, tmp_path):
    data = shared / "data/Task04_Hippocampus"
    monai_run(BUNDLE, "train.json", "evaluate.json", dataset_dir=data, output_dir=tmp_path / "auto", device="cpu")
    assert np.mean([float(row["dice"]) for row in rows(tmp_path / "auto/metrics.csv")]) >= 0.88

    masks = sorted(tmp_path.glob("auto/masks/*.nii.gz"))
    (tmp_path / "scans").mkdir()
    for mask in masks:
        shutil.copy(data / "imagesTr" / mask.name.replace("_seg", ""), tmp_path / "scans")
    options = ["--config_file", BUNDLE / "configs/inference.json", "--bundle_root", BUNDLE, "--device", "cpu"]
    options += ["--dataset_dir", "scans", "--output_dir", "monai"]
    shell(sys.executable, "-m", "monai.bundle", "run", *options, cwd=tmp_path)
    assert len(masks) == 23 and "OpenVINO" in json.loads((tmp_path / "monai/run.json").read_text())["engine"]
    assert all((voxels(mask) == voxels(tmp_path / "monai" / mask.name)).mean() >= 0.999 for mask in masks)

    plain = Segmenter(BUNDLE, engine="plain", device="cpu")
    for mask in masks[::8]:  # it is slow
        name = mask.name.replace("_seg", "")
        found, truth = plain(data / "imagesTr" / name).mask, voxels(data / "labelsTr" / name)
        assert (found == voxels(mask)).mean() >= 0.999
        for value in (1, 2):
            assert abs(dice(found == value, truth == value) - dice(voxels(mask) == value, truth == value)) < 0.001
