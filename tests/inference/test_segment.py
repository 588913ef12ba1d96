"""`leanseg segment` on folders as users have them."""

import json
import signal
import sys

import nibabel as nib
import numpy as np
import pytest
import torch

from shared_networks import InputError, Segmenter
from shared_networks.recipe import Profile, Structure
from shared_networks.scans.hounsfield import in_hounsfield_units, sample_of, shows_ct_air
from tests import phantoms
from tests.commands import (
    LEANSEG,
    TORCHRUN,
    ct_phantom,
    leanseg,
    monai_run,
    refusal,
    rows,
    shell,
    threshold_bundle,
    thresholded,
    tiny_recipe,
    voxels,
    with_weights,
)
from tests.folders import affine_of, blobs, save

CT, MASK = ct_phantom()


@pytest.fixture
def bundle(tmp_path):
    return threshold_bundle(tmp_path / "bundle")


def outcomes(out):
    return {scan["name"]: scan for scan in json.loads((out / "run.json").read_text())["scans"]}


def test_every_format_gives_the_same_mask_and_volumes(bundle, tmp_path):
    scans, out = tmp_path / "@scans #1 é $x", tmp_path / "%2024_01"
    phantoms.write_nifti(scans / "a.NII.GZ", CT.astype(np.float32), affine_of(), endianness=">")
    phantoms.write_nifti(scans / "=b#1.nii", CT[..., None], affine_of(), kind=nib.Nifti2Image)
    phantoms.write_itk(scans / "c.nrrd", CT, affine_of())
    phantoms.write_itk(scans / "deep/c.mha", CT, affine_of())
    phantoms.write_dicom(scans / "series", CT, affine_of(), PatientName="Secret^Name", PatientID="SECRET7")
    (scans / "._a.nii.gz").write_bytes(b"litter")
    leanseg("segment", bundle, scans, out, "--dicom_seg", "True", "--slicer", "True")

    masks = list(out.glob("*_seg.nii.gz"))
    assert len(masks) == len(list(out.glob("*.seg.nrrd"))) == 5 and len(list(out.glob("*.dcm"))) == 1
    for mask in masks:
        np.testing.assert_array_equal(voxels(mask), MASK)
        np.testing.assert_allclose(nib.load(mask).affine, affine_of())
    table = rows(out / "volumes.csv")
    assert {(row["label"], row["volume_ml"]) for row in table} == {("soft", "0.12"), ("bone", "0.168")}
    assert "'=b#1" in {row["case"] for row in table}
    for name in ("run.json", "volumes.csv", "report.html"):
        assert "secret" not in (out / name).read_text(encoding="utf-8").lower()


def test_a_cine_gives_a_4d_mask_and_volumes_by_frame(bundle, tmp_path):
    cine = np.stack([CT, np.where(CT == 600, 0, CT), CT]).astype(np.int16)
    leanseg("segment", bundle, save(tmp_path / "cine.nii.gz", cine), tmp_path / "out")
    np.testing.assert_array_equal(voxels(tmp_path / "out/cine_seg.nii.gz"), np.moveaxis(thresholded(cine), 0, 3))
    assert [row["volume_ml"] for row in rows(tmp_path / "out/volumes.csv") if row["label"] == "bone"] == [
        "0.168",
        "0.0",
        "0.168",
    ]


def test_one_slice_is_padded_and_nan_is_filled_and_flagged(bundle, tmp_path):
    ct = CT[..., 2:3].astype(np.float32)
    ct[12, 12] = np.nan
    result = Segmenter(bundle)(save(tmp_path / "slice.nii.gz", ct))
    np.testing.assert_array_equal(result.mask, MASK[..., 2:3])
    assert "NaN" in result.flags[0]


def test_the_true_spacing_gives_the_volumes_and_the_mask_keeps_the_header(tmp_path):
    path = tmp_path / "acdc_like.nii.gz"
    phantoms.write_nifti(path, CT, np.eye(4), pixdim=[1, 2, 2, 3, 1, 1, 1, 1], qform_code=0)
    result = Segmenter(threshold_bundle(tmp_path / "b", spacing_mm=(3, 2, 2)))(path)
    result.save(tmp_path / "mask.nii.gz")
    assert result.volumes_ml[0]["soft"] == pytest.approx(0.12 * 12)
    np.testing.assert_array_equal(nib.load(tmp_path / "mask.nii.gz").affine, np.eye(4))


MRI = blobs("mri")[0][0]


@pytest.mark.parametrize(
    ("scan", "spacing", "cause"),
    [
        (((CT + 1000) / 1600).astype(np.float32), 1, "Hounsfield"),
        (MRI, 1, "Hounsfield"),
        (np.zeros_like(CT), 1, "every voxel"),
        (CT, 4, "Crop it"),
        (CT, 900, "past the limit"),
    ],
)
def test_what_cannot_be_right_is_refused_at_each_door(scan, spacing, cause, tmp_path):
    profile = Profile(spacing_mm=((1, 1, 1),) * 2, extent_mm=((12, 20, 24),) * 2)
    bundle, out = threshold_bundle(tmp_path / "b", profile), tmp_path / "out"
    path = save(tmp_path / "odd.nii.gz", scan, affine_of([spacing] * 3))
    with pytest.raises(InputError, match=f"odd.nii.gz.*{cause}"):
        Segmenter(bundle)(path)
    assert "odd" in refusal("segment", bundle, path, out)
    with pytest.raises(SystemExit, match="odd"):
        monai_run(bundle, "inference.json", dataset_dir=path, output_dir=out)
    assert cause in outcomes(out)["odd"]["error"] and not list(out.glob("*.nii.gz"))


def test_an_mr_bundle_refuses_a_ct_and_the_wrong_channels(tmp_path):
    recipe = tiny_recipe()
    segmenter = Segmenter(with_weights(recipe, tmp_path / "b"))
    phantoms.write_dicom(tmp_path / "series", MRI)
    for scan, cause in ((save(tmp_path / "ct.nii.gz", CT), "as a CT does"), (tmp_path / "series", "modality is CT")):
        with pytest.raises(InputError, match=cause):
            segmenter(scan)
    network = recipe.network.but(arguments=recipe.network.arguments | {"in_channels": 2})
    two = with_weights(recipe.but(task=recipe.task.but(channels=("T1", "T2")), network=network), tmp_path / "two")
    with pytest.raises(InputError, match=r"1 channel.*takes 2 \(T1, T2\)"):
        Segmenter(two)(save(tmp_path / "one.nii.gz", MRI))


def test_the_unusual_is_flagged_in_the_table_and_the_report(tmp_path):
    profile = Profile(spacing_mm=((1, 1, 1),) * 2, extent_mm=((12, 20, 24),) * 2, volumes_ml=((0.1, 0.2),) * 2)
    save(tmp_path / "in/usual.nii.gz", CT)
    save(tmp_path / "in/coarse.nii.gz", CT, affine_of((2, 2, 2)))
    save(tmp_path / "in/empty.nii.gz", CT.clip(max=50))
    leanseg("segment", threshold_bundle(tmp_path / "b", profile), tmp_path / "in", tmp_path / "out")
    flags = {row["case"]: row["flags"] for row in rows(tmp_path / "out/volumes.csv")}
    assert flags["usual"] == "" and flags["empty"] == "The mask is empty."
    assert all(words in flags["coarse"] for words in ("spacing", "field of view", "bone is"))
    assert "The mask is empty." in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "damaged"),
        (lambda path: torch.save({"model": torch.load(path)}, path), "not a bare state dict"),
        (lambda path: torch.save(torch.nn.Conv3d(1, 4, 1).state_dict(), path), "another network: weight"),
        (lambda path: torch.save(torch.nn.Conv3d(1, 3, 1), path), "more than tensors"),
    ],
)
def test_missing_or_mismatched_weights_give_no_mask(damage, cause, bundle, tmp_path):
    damage(bundle / "models/model.pt")
    assert cause in refusal("segment", bundle, save(tmp_path / "ct.nii.gz", CT), tmp_path / "out")
    assert not (tmp_path / "out").exists()


SWAPPED = (Structure(value=1, name="bone"), Structure(value=4, name="soft"))


@pytest.mark.parametrize("change", [{"spacing_mm": (2, 1, 1)}, {"axes": "SAL"}, {"structures": SWAPPED}])
def test_weights_do_not_run_with_another_meaning(change, bundle, tmp_path):
    other = threshold_bundle(tmp_path / "other", **change)
    with pytest.raises(InputError, match=f"trained with {next(iter(change))}"):
        Segmenter(other, weights=bundle / "models/model.pt")


def test_mistakes_on_the_command_line_are_named(bundle, tmp_path):
    path, out = save(tmp_path / "ct.nii.gz", CT), tmp_path / "out"
    assert "Did you mean --overlap" in refusal("segment", bundle, path, out, "--overlp", "0.2")
    assert "overlap is 2" in refusal("segment", bundle, path, out, "--overlap", "2")
    assert "no such file" in refusal("segment", bundle, tmp_path / "absent.nii", out)
    assert "too many" in refusal("segment", bundle, path, out, "extra")
    assert "Did you mean lhunet_hippocampus" in refusal("segment", "lhunet_hipocampus", path, out)
    assert "leanseg export" in refusal("segment", bundle, path, out, "--engine", "tensorrt")
    assert not list(tmp_path.glob("out/*.nii.gz"))


def test_a_run_carries_on_and_replaces_only_its_own_outdated_masks(bundle, tmp_path):
    scans, out = tmp_path / "in", tmp_path / "in/out"
    for name in "abc":
        save(scans / f"{name}.nii.gz", CT)
    leanseg("segment", bundle, scans, out)
    written = (out / "a_seg.nii.gz").stat().st_mtime_ns
    (out / "b_seg.nii.gz").unlink()
    save(scans / "c.nii.gz", CT.clip(max=250))
    leanseg("segment", bundle, scans, out)
    assert (out / "a_seg.nii.gz").stat().st_mtime_ns == written and set(outcomes(out)) == set("abc")
    assert (voxels(out / "b_seg.nii.gz").max(), voxels(out / "c_seg.nii.gz").max()) == (4, 1)

    save(out / "a_seg.nii.gz", MASK * 0)  # corrected by hand
    assert "1 scan(s) failed: a" in refusal("segment", bundle, scans, out, "--overlap", "0.25")
    assert "failed: b" in refusal("segment", bundle, save(tmp_path / "other/b.nii.gz", CT.clip(max=250)), out)
    assert (voxels(out / "a_seg.nii.gz").max(), voxels(out / "b_seg.nii.gz").max()) == (0, 4)
    leanseg("segment", bundle, scans, out, "--overwrite", "True")
    assert voxels(out / "a_seg.nii.gz").max() == 4


def test_bad_files_are_named_under_a_memory_cap_and_the_good_ones_finish(bundle, tmp_path):
    import resource

    scans, out = tmp_path / "in", tmp_path / "out"
    whole = save(scans / "good.nii.gz", CT).read_bytes()
    (scans / "truncated.nii.gz").write_bytes(whole[: len(whole) // 2])
    (scans / "empty.nii.gz").touch()
    phantoms.write_nifti(scans / "oversized.nii", CT, dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])
    save(scans / "resampled.nii.gz", CT, affine_of((60, 60, 60)))  # under the limit, but past the cap
    done = shell(
        *LEANSEG,
        "segment",
        bundle,
        scans,
        out,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 * 2**30,) * 2),
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert all(f"{name} failed" in done.stderr for name in ("truncated", "empty", "oversized", "resampled"))
    assert [path.name for path in out.glob("*.nii.gz")] == ["good_seg.nii.gz"]


def test_a_run_killed_while_writing_leaves_no_mask_and_then_carries_on(bundle, tmp_path):
    path, out = save(tmp_path / "ct.nii.gz", CT), tmp_path / "out"
    program = (
        "import os, shared_networks.cli as c; sync = os.fsync; "
        "os.fsync = lambda f: os.kill(os.getpid(), 9) if os.pread(f, 2, 0) == bytes([31, 139]) else sync(f); c.main()"
    )
    assert shell(sys.executable, "-c", program, "segment", bundle, path, out, check=False).returncode == -signal.SIGKILL
    assert not list(out.rglob("*.nii.gz"))
    leanseg("segment", bundle, path, out)
    np.testing.assert_array_equal(voxels(out / "ct_seg.nii.gz"), MASK)


def test_torchrun_shares_a_folder(bundle, tmp_path):
    for name in "abc":
        save(tmp_path / f"in/{name}.nii.gz", CT)
    shell(*TORCHRUN, *LEANSEG[1:], "segment", bundle, tmp_path / "in", tmp_path / "out")
    assert [row["case"] for row in rows(tmp_path / "out/volumes.csv")] == list("aabbcc")


def test_a_real_ct_series_gives_the_mask_of_its_nifti_conversion(shared, tmp_path):
    import SimpleITK as sitk

    series = shared / "data/dicom/ct_abdomen_jpeg2000"
    converted = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(series)))
    sitk.WriteImage(sitk.DICOMOrient(converted, "LAS"), tmp_path / "converted.nii.gz")
    segmenter = Segmenter(threshold_bundle(tmp_path / "b", patch=(16, 64, 64), spacing_mm=(3, 2, 2)), engine="plain")
    masks = []
    for index, scan in enumerate((series, tmp_path / "converted.nii.gz")):
        segmenter(scan).save(tmp_path / f"{index}.nii.gz")
        masks.append(nib.as_closest_canonical(nib.load(tmp_path / f"{index}.nii.gz")))
    np.testing.assert_allclose(masks[0].affine, masks[1].affine, atol=1e-3)
    np.testing.assert_array_equal(masks[0].dataobj, masks[1].dataobj)
    assert set(np.unique(masks[0].dataobj)) == {0, 1, 4}


def test_another_bundle_with_the_same_labels_does_not_replace_masks(bundle, tmp_path):
    path, out = save(tmp_path / "ct.nii.gz", CT), tmp_path / "out"
    leanseg("segment", bundle, path, out)
    assert "failed" in refusal("segment", threshold_bundle(tmp_path / "other", spacing_mm=(2, 2, 2)), path, out)
    np.testing.assert_array_equal(voxels(out / "ct_seg.nii.gz"), MASK)


def test_a_scan_that_is_now_refused_loses_its_old_mask(bundle, tmp_path):
    path, out = save(tmp_path / "ct.nii.gz", CT), tmp_path / "out"
    leanseg("segment", bundle, path, out)
    refusal("segment", bundle, save(path, MRI), out)
    assert not list(out.glob("*.nii.gz"))


def test_outputs_beside_the_scans_are_not_taken_for_scans(bundle, tmp_path):
    save(tmp_path / "in/a_1.nii.gz", CT)
    save(tmp_path / "in/cine.nii.gz", np.stack([CT, CT]))
    for _ in range(2):
        leanseg("segment", bundle, tmp_path / "in", tmp_path / "in", "--probabilities", "True")
    assert set(outcomes(tmp_path / "in")) == {"a_1", "cine"}


def test_real_scans_are_told_apart_by_their_values(shared):
    ct, mr = (sample_of(voxels(shared / f"data/abdomen/{name}.nii.gz")) for name in ("ct", "mr"))
    body = ct[ct > -200]
    assert all(map(in_hounsfield_units, (ct, body, ct.clip(-125, 275)))) and not shows_ct_air(mr)
    assert not any(map(in_hounsfield_units, (mr, ct + 1024, np.where(ct < -1000, -2000, ct + 1024), ct / 1000)))
