"""A marker keeps its patient coordinates from any format, through the reader, to every kind of mask."""

import nibabel
import nrrd
import numpy as np
import pytest
from nibabel.affines import apply_affine

from shared_networks.scans.read import read_scan
from shared_networks.scans.write import write_mask
from tests.phantoms import random_affine, write_dicom, write_enhanced_dicom, write_itk, write_nifti

FORMATS = {
    "a.nii.gz": write_nifti,
    "qform.nii": lambda *given: write_nifti(*given, sform_code=0),
    "a.nrrd": write_itk,
    "a.mha": write_itk,
    "series": write_dicom,
    "enhanced.dcm": write_enhanced_dicom,
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_marker_stays_where_it_is_in_the_patient(tmp_path, name):
    for seed in range(16):
        rng = np.random.default_rng(seed)
        affine = random_affine(rng, shear=0 if "qform" in name else rng.choice([0, 1e-4, 0.4]))
        voxels = np.zeros(rng.integers(2, 8, 3), np.int16)
        marker = rng.integers(voxels.shape)
        voxels[*marker] = 500
        folder = tmp_path / str(seed)
        FORMATS[name](folder / name, voxels, affine)

        scan = read_scan(folder / name)
        for mask_name in ("m.nii.gz", "m.seg.nrrd"):
            write_mask(folder / mask_name, scan.voxels == 500, scan.header, {1: "marker"})
        image = nibabel.load(folder / "m.nii.gz")
        labels, fields = nrrd.read(str(folder / "m.seg.nrrd"))
        for found in (
            apply_affine(scan.grid.affine, np.argwhere(scan.voxels[0])),
            apply_affine(image.affine, np.argwhere(image.get_fdata())),
            (np.argwhere(labels) @ fields["space directions"] + fields["space origin"]) * (-1, -1, 1),
        ):
            np.testing.assert_allclose(found, [apply_affine(affine, marker)], atol=0.01, err_msg=f"seed {seed}")
