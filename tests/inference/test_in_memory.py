"""Scans that other libraries hold in memory, and the way in which MONAI Label and Deploy call a bundle's parts."""

import copy
import json
from importlib import metadata
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import LoadImage, MapTransform, Orientation

from shared_networks import InputError, Segmenter, packages
from shared_networks.inference.weights import read_weights
from shared_networks.inference.weights_paths import MODEL
from shared_networks.scans.read import read_scan
from tests.commands import ct_phantom, edit, monai_run, refusal, threshold_bundle, tiny_recipe, with_weights
from tests.folders import write_decathlon
from tests.phantoms import AXIAL, FLIP, noise, random_affine, write_dicom, write_nifti
from tests.tiny import SMALL_UNET

CT, MASK = ct_phantom()
READERS = {
    "nibabel": nib.load,
    "SimpleITK": lambda path: sitk.ReadImage(str(path)),
    "MetaTensor": lambda path: LoadImage()(str(path)),
    "MetaTensor with channels": lambda path: LoadImage(ensure_channel_first=True)(str(path)),
}


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return Segmenter(threshold_bundle(tmp_path_factory.mktemp("b"), resample="never"), device="cpu", engine="plain")


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("shape", [(9, 8, 6), (9, 8, 6, 2)])
def test_an_image_reads_as_its_file(tmp_path, reader, shape):
    affine = random_affine(np.random.default_rng(0))
    scan = read_scan(READERS[reader](write_nifti(tmp_path / "a.nii", noise(shape), affine, scl_slope=2, scl_inter=-5)))
    assert np.array_equal(np.moveaxis(scan.voxels, 0, 3).squeeze(), noise(shape) * 2 - 5)
    np.testing.assert_allclose(scan.grid.affine, affine, atol=1e-3)
    assert not scan.header.flags


@pytest.mark.parametrize("reader", READERS)
def test_the_mask_and_the_flags_are_the_files(tmp_path, segmenter, reader):
    result = segmenter(READERS[reader](write_nifti(tmp_path / "a.nii", CT)))
    assert np.array_equal(result.mask, MASK)
    assert (result.volumes_ml[0], result.flags) == (pytest.approx({"soft": 0.216, "bone": 0.3024}), [])
    result.save(tmp_path / "mask.nii.gz")
    np.testing.assert_allclose(nib.load(tmp_path / "mask.nii.gz").affine, AXIAL, atol=1e-4)

    unoriented = write_nifti(tmp_path / "b.nii", CT, qform_code=0, sform_code=0)
    assert segmenter(READERS[reader](unoriented)).flags == segmenter(unoriented).flags != []
    with pytest.raises(InputError, match=r"in memory\): its values run from .* not a CT"):
        segmenter(READERS[reader](write_nifti(tmp_path / "c.nii", np.abs(noise()))))


def test_changes_in_memory_count_and_the_image_is_left_alone(tmp_path, segmenter):
    image = LoadImage(ensure_channel_first=True)(str(write_nifti(tmp_path / "a.nii", CT)))
    image[0, 4:10, 3:8, 1:5], image[0, 3, 0, 0] = 0, float("nan")
    assert np.array_equal(segmenter(image).mask, MASK * (MASK == 4))
    assert image.isnan().sum() == 1
    turned = Orientation("SAR")(image)
    assert np.array_equal(segmenter(turned).mask, (MASK * (MASK == 4)).T[:, ::-1, ::-1])
    np.testing.assert_allclose(read_scan(turned).grid.affine, turned.affine)

    moved = nib.load(tmp_path / "a.nii")
    moved.affine[:3, :3] *= 2
    np.testing.assert_allclose(read_scan(moved).grid.spacing_mm, [1.6, 1.8, 5], rtol=1e-5)
    in_lps = MetaTensor(CT, affine=torch.tensor(FLIP @ AXIAL), meta={"space": "LPS"})
    np.testing.assert_allclose(read_scan(in_lps).grid.affine, AXIAL)


def test_what_has_no_geometry_is_flagged_or_refused(segmenter):
    for image in (MetaTensor(CT), sitk.GetImageFromArray(CT.T), nib.Nifti1Image(CT, None)):
        result = segmenter(image)
        assert np.array_equal(result.mask, MASK)
        assert "Check left and right" in result.flags[0]
    wrong = {
        "ndarray is not a scan": CT,
        "Tensor is not a scan": torch.from_numpy(CT),
        "no batch axis": MetaTensor(CT[None, None]),
        "not grey values": nib.Nifti1Image(CT.astype(np.complex64), AXIAL),
        "its modality is MR": MetaTensor(CT, meta={"Modality": "MR"}),
        "No scan was given": None,
    }
    for cause, image in wrong.items():
        with pytest.raises(InputError, match=cause):
            segmenter(image)


def as_host(module, bundle, work):
    """Calls `work` from a method of a class in that module, as the hosts do. tools/hosts runs the real ones."""
    names = {"__name__": module}
    exec("class Host:\n    def call(self, work): return work()", names)
    host = names["Host"]()
    host.bundle_path = bundle
    return host.call(work)


def deploys_parts(bundle):
    parser = ConfigParser()
    parser.read_config(bundle / "configs/inference.json")
    keys = ("inferer", "preprocessing", "postprocessing", "network")
    module = "monai.deploy.operators.monai_bundle_inference_operator"
    return as_host(module, bundle, lambda: [parser.get_parsed_content(key) for key in keys])


def test_under_deploy_the_bundle_is_found_and_writes_nothing(tmp_path, monkeypatch, caplog):
    bundle = threshold_bundle(tmp_path / "b", resample="never")
    monkeypatch.chdir(tmp_path)
    inferer, before, after, network = deploys_parts(bundle)
    assert all(isinstance(steps.transforms[0], MapTransform) for steps in (before, after))
    swapped = AXIAL * [0.9 / 0.8, 0.8 / 0.9, 1, 1]
    meta = {"affine": swapped, "nifti_affine_transform": swapped, "row_pixel_spacing": 0.9, "col_pixel_spacing": 0.8}
    for voxels, expected in ((CT, MASK), (CT.clip(max=50), 0 * MASK)):
        item = before({"image": MetaTensor(voxels, meta=meta)})
        pred = after(item | {"pred": inferer(inputs=item["image"][None], network=network)[0]})["pred"]
        assert np.array_equal(pred, expected[None])
    np.testing.assert_allclose(pred.affine, AXIAL)
    assert "The mask is empty" in caplog.text
    assert not list(tmp_path.rglob("eval"))

    edit(bundle, "inference.json", {"task#axes": "SAL"})
    with pytest.raises(RuntimeError) as error:
        deploys_parts(bundle)
    assert "trained with axes SAR" in str(error.getrepr())


@pytest.mark.filterwarnings("ignore")
def test_deploys_torchscript_runs_unless_it_is_stale(tmp_path):
    bundle = threshold_bundle(tmp_path, resample="never")
    inferer, before, _, network = deploys_parts(bundle)
    image = before({"image": nib.Nifti1Image(CT, AXIAL)})["image"][None]
    scripted, stale = (torch.jit.script(copy.deepcopy(network)) for _ in range(2))
    assert np.array_equal(inferer(image, SimpleNamespace(predictor=scripted))[0, 0], MASK)
    stale.bias.data += 1e-4
    with pytest.raises(InputError, match="other weights"):
        inferer(image, stale)


def test_the_metadata_names_the_values_in_the_mask(tmp_path):
    described = json.loads((threshold_bundle(tmp_path) / "configs/metadata.json").read_bytes())
    assert described["network_data_format"]["outputs"]["pred"]["channel_def"] == {
        "0": "background",
        "1": "soft",
        "4": "bone",
    }


@pytest.mark.filterwarnings("ignore")
def test_labels_overrides_fine_tune_the_weights_that_it_serves(tmp_path):
    bundle, data = with_weights(tiny_recipe(network=SMALL_UNET), tmp_path / "b"), write_decathlon(tmp_path / "data")
    cases = [{"image": str(path), "label": str(data / "labelsTr" / path.name)} for path in data.glob("imagesTr/*")]
    shipped, before = (bundle / MODEL).read_bytes(), read_weights(bundle / MODEL)[0]
    loader = {"_target_": "CheckpointLoader", "load_path": str(bundle / MODEL), "load_dict": {"model": "$@network"}}
    overrides = {"train#trainer#max_epochs": 1, "train#handlers": [loader | {"strict": False}], "device": "cpu"}
    overrides |= {"train#dataset#data": cases[1:], "validate#dataset#data": cases[:1], "seed": 5}
    as_host("monailabel.tasks.train.bundle", bundle, lambda: monai_run(bundle, "train.json", **overrides))
    moved = [float((tensor - before[name]).abs().max()) for name, tensor in read_weights(bundle / MODEL)[0].items()]
    assert 0 < max(moved) < 0.05
    assert [path.read_bytes() for path in bundle.glob("runs/replaced-*.pt")] == [shipped]


def test_dicom_says_what_to_install_beside_monai_label(tmp_path, monkeypatch):
    write_dicom(tmp_path / "series", CT)
    held_back = {"pydicom": "2.4.5", "highdicom": "0.22.0"}
    monkeypatch.setattr(packages, "version", lambda name: held_back.get(name) or metadata.version(name))
    message = refusal("segment", threshold_bundle(tmp_path / "c"), tmp_path / "series", tmp_path, "--dicom_seg", True)
    assert "pip install 'highdicom>=0.25'" in message
    with pytest.raises(InputError, match=r"pip install 'pydicom>=3\.0\.1'\."):
        packages.require("Reading DICOM")
