"""The shipped head bundle, on real heads and on what is no head."""

import json
import shutil
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest

from shared_networks import InputError, Segmenter
from shared_networks.bundling.locate import SHIPPED
from shared_networks.inference.locating.crops import levels_of
from tests import folders
from tests.commands import ROOT, leanseg, monai_run, rows, shell, voxels
from tools.benchmarks import heads
from tools.recipes.shipped import HIPPOCAMPUS_HEAD

BUNDLE = SHIPPED / "lhunet_hippocampus_head"
SCAN = ROOT / "tools/demo/icbm152.nii.gz"


@pytest.fixture(scope="module")
def segmenter():
    return Segmenter(BUNDLE, engine="openvino", precision="fp32")


def test_the_demo_finds_both_hippocampi_of_the_template(tmp_path):
    shell(sys.executable, "-m", "tools.demo", tmp_path, cwd=ROOT)
    assert all(1 < float(row["volume_ml"]) < 3 and not row["flags"] for row in rows(tmp_path / "volumes.csv"))
    mask = nib.load(tmp_path / "icbm152_seg.nii.gz")
    centres = [np.argwhere(np.asanyarray(mask.dataobj) == value).mean(0) for value in (1, 2, 3, 4)]
    in_mni = [(-26, -14, -20), (-27, -30, -9), (26, -14, -20), (27, -30, -9)]
    np.testing.assert_allclose(nib.affines.apply_affine(mask.affine, centres), in_mni, atol=4)
    (sides,) = rows(tmp_path / "asymmetry.csv")
    assert abs(float(sides["asymmetry_percent"])) < 3  # the template is symmetric
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [report.count(f'"title":"{title}"') for title in ("Left", "Right", "Whole scan")] == [2, 2, 2]
    assert (tmp_path / "overlay.png").stat().st_size > 10_000


def test_the_levels_are_those_of_the_training_crops(shared):
    found = []
    for path in sorted(shared.glob("data/Task04_Hippocampus/labelsTr/*.nii.gz"))[::5]:
        image = voxels(path.parents[1] / "imagesTr" / path.name).astype(float)
        found.append(levels_of((image - image.mean()) / image.std(), voxels(path) > 0))
    np.testing.assert_allclose(np.mean(found, 0), HIPPOCAMPUS_HEAD.search.levels, atol=0.04)


def test_dice_against_peoples_labels(shared, segmenter):
    dice = []
    for path in sorted(shared.glob("data/heads/stripped/images/*")):
        result = segmenter(path)
        dice += heads.side_dice(result.mask, voxels(path.parents[1] / "labels" / path.name))
        assert not result.flags
    assert len(dice) == 16 and np.mean(dice) >= 83 and min(dice) >= 74


def test_pose_neck_bias_and_storage_leave_the_volumes_of_a_head_with_skull(shared, segmenter, tmp_path):
    head = nib.load(shared / "data/heads/with_skull/head_0.88mm.nii.gz")
    mask, volumes = heads.volumes_of(segmenter, head, tmp_path)
    changed = heads.moved(heads.with_neck(heads.biased(head, (0.3, -0.2, 0.4))), (0, 0, 0), (300, -200, 500))
    for other in (changed, heads.turned(head, (-25, 10, 12))):
        found = heads.volumes_of(segmenter, other, tmp_path)[1]
        np.testing.assert_allclose(found.reshape(2, 2).sum(1), volumes.reshape(2, 2).sum(1), rtol=0.03)
    order = np.array([[2, -1], [0, 1], [1, 1]])
    stored = head.as_reoriented(order)
    nib.save(nib.MGHImage(np.asanyarray(stored.dataobj), stored.affine), tmp_path / "head.mgz")
    expected = nib.Nifti1Image(mask, head.affine).as_reoriented(order).dataobj
    assert (segmenter(tmp_path / "head.mgz").mask != expected).sum() < 0.005 * np.count_nonzero(mask)


def test_a_tilt_leaves_the_volumes_of_a_coarse_head(shared, segmenter, tmp_path):
    head = nib.load(shared / "data/heads/with_skull/head_1.75mm.nii.gz")
    upright, tilted = (heads.volumes_of(segmenter, h, tmp_path)[1] for h in (head, heads.turned(head, (17, -17, 17))))
    np.testing.assert_allclose(tilted.reshape(2, 2).sum(1), upright.reshape(2, 2).sum(1), rtol=0.03)


def test_a_heart_and_a_crop_are_refused(shared, segmenter):
    heart = shared / "data/ACDC/database/training/patient001/patient001_frame01.nii.gz"
    for scan in (heart, SCAN.with_name("icbm152_right_hippocampus.nii.gz")):
        with pytest.raises(InputError, match=r"no T1-weighted head was found.*use lhunet_hippocampus\."):
            segmenter(scan)


def test_the_weights_ship_once_and_an_archive_stands_alone(tmp_path, monkeypatch):
    assert not (BUNDLE / "models/model.pt").exists()
    leanseg("pack", BUNDLE.name, tmp_path)
    (archive,) = tmp_path.glob("*.zip")
    with zipfile.ZipFile(archive) as zipped:
        assert b"McGill" in zipped.read(f"{BUNDLE.name}/template/NOTICE.md")
    monkeypatch.setattr("shared_networks.inference.weights_paths.SHIPPED", tmp_path / "none")
    assert np.unique(Segmenter(archive, engine="openvino")(SCAN).mask).tolist() == [0, 1, 2, 3, 4]


def test_a_copy_runs_under_monai_and_trains_weights_of_its_own(tmp_path):
    bundle = shutil.copytree(BUNDLE, tmp_path / "mine")
    monai_run(bundle, "inference.json", dataset_dir=SCAN, output_dir=tmp_path / "out", engine="openvino")
    assert len(rows(tmp_path / "out/volumes.csv")) == 4
    data = folders.write_decathlon(tmp_path / "data", channels=("MRI",))
    monai_run(bundle, "train.json", dataset_dir=data, steps=1, initial_weights=bundle, profile=None)
    assert json.loads((bundle / "models/training.json").read_text())["fine_tuned"]
    card = (bundle / "docs/README.md").read_text(encoding="utf-8")
    assert "4 right posterior" in card and "Fine-tuned" in card
    own, shipped = (Segmenter(each).network.classifier.weight for each in (bundle, BUNDLE))
    assert not own.equal(shipped)
