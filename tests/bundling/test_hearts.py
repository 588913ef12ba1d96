"""The shipped cardiac weights, on patients that they never saw."""

import nibabel as nib
import numpy as np
import pytest

from shared_networks.evaluation import metrics
from tests.commands import leanseg, rows, voxels

HELD_OUT = ("016", "026", "044", "063", "083")  # one of each diagnosis
# ACDC's headers all say LPS. A scanner's tell where the stack really lies, so its hearts reach the network turned.
POSES = {"reversed": ([0, 1, 2], [1, 1, -1]), "transposed": ([1, 0, 2], [1, 1, 1]), "lying": ([2, 0, 1], [-1, -1, 1])}


def frames_of(shared, patient):
    labels = sorted(shared.glob(f"data/ACDC/*/training/patient{patient}/*_gt.nii.gz"))
    return [label.with_name(label.name.replace("_gt", "")) for label in labels], labels


@pytest.fixture(scope="module")
def cines(shared, tmp_path_factory):
    """Each patient's two labelled frames as one 4D scan, segmented by the default engine and the plain one."""
    folder = tmp_path_factory.mktemp("acdc")
    (folder / "scans").mkdir()
    for patient in HELD_OUT:
        frames = [nib.load(scan) for scan in frames_of(shared, patient)[0]]
        nib.save(nib.concat_images(frames), folder / "scans" / f"{patient}.nii.gz")
    for pose, (order, signs) in POSES.items():
        cine = nib.load(folder / "scans" / f"{HELD_OUT[0]}.nii.gz")
        affine = np.eye(4)
        affine[:3, :3] = np.diag([-1, -1, 1])[:, order] * signs * cine.header.get_zooms()[:3]
        nib.save(nib.Nifti1Image(cine.get_fdata(dtype=np.float32), affine), folder / "scans" / f"{pose}.nii.gz")
    leanseg("segment", "lhunet_heart", folder / "scans", folder / "auto", "--device", "cpu")
    plain = folder / "scans" / f"{HELD_OUT[0]}.nii.gz"
    leanseg("segment", "lhunet_heart", plain, folder / "plain", "--device", "cpu", "--engine", "plain")
    return folder


def truth_of(shared, patient):
    return np.stack([voxels(label) for label in frames_of(shared, patient)[1]], -1)


def dice(mask, truth):
    return np.mean([metrics.dice(mask == value, truth == value) for value in (1, 2, 3)])


def test_dice(shared, cines):
    assert np.mean([dice(voxels(cines / f"auto/{p}_seg.nii.gz"), truth_of(shared, p)) for p in HELD_OUT]) > 0.89


def test_the_papers_network_finds_a_heart_upright_and_turned(shared, cines, tmp_path):
    for name in (HELD_OUT[0], "lying"):
        leanseg("segment", "lhunet_acdc", cines / f"scans/{name}.nii.gz", tmp_path / name, "--device", "cpu")
    truth = truth_of(shared, HELD_OUT[0])
    upright, turned = (dice(voxels(tmp_path / name / f"{name}_seg.nii.gz"), truth) for name in (HELD_OUT[0], "lying"))
    assert upright > 0.89 and turned > upright - 0.02


@pytest.mark.parametrize("pose", POSES)
def test_the_hearts_pose_does_not_matter(pose, shared, cines):
    truth = truth_of(shared, HELD_OUT[0])
    turned, upright = (dice(voxels(cines / f"auto/{name}_seg.nii.gz"), truth) for name in (pose, HELD_OUT[0]))
    assert turned > upright - 0.02


def test_the_default_engine_gives_the_plain_paths_mask(shared, cines):
    fast, plain = (voxels(cines / engine / f"{HELD_OUT[0]}_seg.nii.gz") for engine in ("auto", "plain"))
    truth = truth_of(shared, HELD_OUT[0])
    assert (fast == plain).mean() >= 0.999 and abs(dice(fast, truth) - dice(plain, truth)) < 0.001


def test_the_ejection_fraction_is_near_the_labels(shared, cines):
    table = [row for row in rows(cines / "auto/volumes.csv") if row["label"] == "left ventricle"]
    errors = []
    for patient in HELD_OUT:
        found = [float(row["volume_ml"]) for row in table if row["case"] == patient]
        labelled = (truth_of(shared, patient) == 3).sum((0, 1, 2))
        errors.append(abs(min(found) / max(found) - min(labelled) / max(labelled)))
    assert np.mean(errors) < 0.05 and max(errors) < 0.12  # patient 063 gains a basal slice at end-systole
