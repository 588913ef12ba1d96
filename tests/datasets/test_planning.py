"""What `leanseg new` chooses, on datasets whose right plan is known."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from shared_networks.bundling.new import plan_for
from shared_networks.datasets.planning.network import affordable_spacing, plan_network
from tests import folders


@pytest.mark.parametrize(("classes", "widths"), [(3, [4, 8]), (5, [8, 16]), (9, [12, 16]), (100, [16, 16])])
def test_more_classes_get_a_wider_network_on_a_smaller_patch(classes, widths):
    narrow, wide = (plan_network("lhunet", "cpu", (160, 160, 160), (1, 1, 1), 1, count) for count in (2, classes))
    assert wide.arguments["widths"][:2] == widths
    assert np.prod(wide.patch_size) * widths[0] <= 1.6 * np.prod(narrow.patch_size) * 4


def test_thick_slices_are_convolved_in_plane_until_the_voxels_are_about_as_wide():
    def levels(thickness):
        return plan_network("lhunet", "cpu", (10, 263, 230), (thickness, 1.5, 1.5), 1, 4).arguments["in_plane_levels"]

    assert [levels(thickness) for thickness in (1.5, 2.5, 3, 6, 10)] == [0, 0, 1, 2, 3]
    assert levels(5) == 1  # the second level halves the slices, so it must see across them


def test_spacing_is_coarsened_only_for_large_scans_and_as_far_as_the_smallest_structure_allows():
    ct = ((134, 512, 512), (3, 0.76, 0.76))
    assert affordable_spacing("cpu", *ct, smallest_ml=1000).tolist() == pytest.approx([3, 2.8, 2.8], abs=0.06)
    assert affordable_spacing("cpu", *ct, smallest_ml=3.4).tolist() == pytest.approx([3, 1.5, 1.5], abs=0.03)
    assert affordable_spacing("gpu", *ct, smallest_ml=1000)[1] < 1.5
    assert affordable_spacing("cpu", *ct, smallest_ml=0.1).tolist() == [3, 0.76, 0.76]
    assert affordable_spacing("cpu", (10, 256, 216), (10, 1.5, 1.5), 100).tolist() == [10, 1.5, 1.5]


@pytest.mark.parametrize(
    ("degrees", "origin", "twins", "any_pose"),
    [(0, 30, False, False), (40, 30, False, True), (0, 0, False, True), (40, 30, True, False)],
)
def test_thick_stacks_train_for_any_pose_if_they_may_lie_any_way(degrees, origin, twins, any_pose, tmp_path):
    affine, labels = np.diag([1.0, 1, 8, 1]), np.zeros((24, 24, 4), np.uint8)
    affine[:3, :3], affine[:3, 3] = Rotation.from_euler("x", degrees, True).as_matrix() @ affine[:3, :3], origin
    labels[2:8, 8:14], labels[16 : 22 if twins else 18, 8:14] = 1, 2
    for name in "abc":
        folders.save(tmp_path / f"images/{name}.nii.gz", folders.blobs(name, labels.shape)[0], affine)
        folders.save(tmp_path / f"labels/{name}.nii.gz", labels, affine)
    training = plan_for(tmp_path, "any", "lhunet", "", "cpu")[0].training
    assert training.mirror_axes == ((0, 1, 2) if any_pose else ())
    assert (training.augmentation[0].range == (-90, 90)) == any_pose
    assert "bias" in {step.kind for step in training.augmentation}


def test_only_stacks_through_the_ventricles_get_the_cardiac_table(tmp_path):
    folders.write_acdc(tmp_path / "hearts")
    folders.write_plain(tmp_path / "others", spacing=(1.5, 1.5, 10), values=(1, 2, 3))
    tables = {name: plan_for(tmp_path / name, "any", "lhunet", "", "cpu")[0].tables for name in ("hearts", "others")}
    assert tables == {"hearts": ("CardiacFunctiond",), "others": ()}
