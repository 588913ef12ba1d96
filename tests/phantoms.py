"""Small generated scans in each format, written without leanseg's own code.

Voxels are (i, j, k) or (i, j, k, frames), and affines lead to RAS millimetres.
"""

import gzip
import zipfile
from pathlib import Path

import nibabel
import numpy as np

FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])  # between RAS and LPS
AXIAL = np.array([[-0.8, 0, 0, 30], [0, -0.9, 0, 40], [0, 0, 2.5, -50], [0, 0, 0, 1]])
PATIENT = {"PatientName": "Quill^Zebedee", "PatientID": "MRN7741903", "PatientBirthDate": "19310214"}


def noise(shape=(9, 8, 6), seed=0):
    """int16 voxels in the range of a CT."""
    return np.random.default_rng(seed).integers(-1000, 1500, shape, dtype=np.int16)


def random_affine(rng, *, shear=0.0):
    """Any rotation, handedness, spacing and origin. `shear` leans axis k toward j, as a tilted gantry does."""
    axes = np.linalg.qr(rng.normal(size=(3, 3)))[0] * rng.choice([-1, 1], 3)
    axes[:, 2] += shear * axes[:, 1]
    affine = np.eye(4)
    affine[:3] = np.column_stack([axes * rng.uniform(0.5, 4, 3), rng.uniform(-200, 200, 3)])
    return affine


def write_nifti(path, voxels, affine=AXIAL, *, kind=nibabel.Nifti1Image, endianness="<", **fields):
    """`fields` are then set in the stored header, with no checks."""
    header = kind.header_class(endianness=endianness)
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(voxels.dtype)
    header.set_qform(affine, 1)
    header.set_sform(affine, 1)
    header["vox_offset"] = header.single_vox_offset
    for name, value in fields.items():
        header[name] = value
    content = header.binaryblock + bytes(4) + voxels.astype(voxels.dtype.newbyteorder(endianness)).tobytes("F")
    path = _made(path)
    path.write_bytes(gzip.compress(content, 1) if path.name.lower().endswith(".gz") else content)
    return path


def write_itk(path, voxels, affine=AXIAL, *, compress=False):
    """NRRD, NHDR, MHA or MHD, by suffix. Frames become the components of a vector image."""
    import SimpleITK as sitk

    image = sitk.GetImageFromArray(np.swapaxes(voxels, 0, 2), isVector=voxels.ndim == 4)
    lps = FLIP @ affine
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    sitk.WriteImage(image, str(_made(path)), compress)
    return Path(path)


def write_hdf5(path, **datasets):
    import h5py

    with h5py.File(_made(path), "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values, compression="gzip")
    return Path(path)


def write_dicom(folder, voxels, affine=AXIAL, *, name="IM{:04}", syntax=None, intercept=-1024, **tags):
    """One file a slice and frame, as a CT unless `tags` say otherwise. Returns the files, slice after slice.

    A tag of None is left out, and a function is given the slice and the frame.
    """
    voxels = voxels.reshape(*voxels.shape[:3], -1)
    common = _series_tags(tags.get("Modality", "CT"), enhanced=False)
    files = []
    for k, frame in np.ndindex(voxels.shape[2:]):
        place = {
            **_measures(affine),
            **_orientation(affine),
            **_position(affine, k),
            **({"RescaleSlope": 1, "RescaleIntercept": intercept} if intercept else {}),
            "InstanceNumber": len(files) + 1,
        }
        own = {key: value(k, frame) if callable(value) else value for key, value in tags.items()}
        files.append(_made(Path(folder) / name.format(len(files))))
        _save(files[-1], common | place | own, voxels[:, :, k, frame].T - intercept, syntax)
    return files


def write_enhanced_dicom(path, voxels, affine=AXIAL, *, syntax=None, seed=0, **tags):
    """One enhanced multi-frame CT file, with its frames shuffled."""
    voxels = voxels.reshape(*voxels.shape[:3], -1)
    order = np.random.default_rng(seed).permutation(list(np.ndindex(voxels.shape[2:]))).tolist()
    shared = {
        "PixelMeasuresSequence": [_dataset(_measures(affine))],
        "PlaneOrientationSequence": [_dataset(_orientation(affine))],
        "PixelValueTransformationSequence": [_dataset({"RescaleSlope": 1, "RescaleIntercept": -1024})],
    }
    per_frame = [
        {
            "PlanePositionSequence": [_dataset(_position(affine, k))],
            "FrameContentSequence": [_dataset({"TemporalPositionIndex": frame + 1})],
        }
        for k, frame in order
    ]
    groups = {
        "SharedFunctionalGroupsSequence": [_dataset(shared)],
        "PerFrameFunctionalGroupsSequence": [_dataset(group) for group in per_frame],
    }
    pixels = np.stack([voxels[:, :, k, frame].T for k, frame in order]) + 1024
    _save(_made(path), _series_tags(tags.get("Modality", "CT"), enhanced=True) | groups | tags, pixels, syntax)
    return Path(path)


def write_zip(path, folder):
    with zipfile.ZipFile(_made(path), "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(Path(folder).rglob("*")):
            archive.write(file, file.relative_to(folder))
    return Path(path)


def _made(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def _series_tags(modality, enhanced):
    from pydicom import uid

    return {
        **PATIENT,
        **{name: uid.generate_uid() for name in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")},
        "SOPClassUID": getattr(uid, f"{'Enhanced' * enhanced}{'MR' if modality == 'MR' else 'CT'}ImageStorage"),
        "Modality": modality,
        "SeriesNumber": 2,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
    }


def _decimals(values):
    return [f"{value:.9g}" for value in values]


def _measures(affine):
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    return {"PixelSpacing": _decimals(spacing[1::-1]), "SliceThickness": f"{spacing[2]:.6g}"}


def _orientation(affine):
    axes = (FLIP @ affine)[:3, :2]
    return {"ImageOrientationPatient": _decimals((axes / np.linalg.norm(axes, axis=0)).T.ravel())}


def _position(affine, k):
    return {"ImagePositionPatient": _decimals((FLIP @ affine @ (0, 0, k, 1))[:3])}


def _dataset(tags):
    from pydicom import Dataset

    dataset = Dataset()
    dataset.update({name: value for name, value in tags.items() if value is not None})
    return dataset


def _save(path, tags, pixels, syntax):
    import imagecodecs
    from pydicom import encaps, uid

    dataset = _dataset({"SOPInstanceUID": uid.generate_uid()} | tags)
    pixels = np.ascontiguousarray(pixels, np.int16 if pixels.min() < 0 else np.uint16)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16, generate_instance_uid=False)
    if syntax == uid.RLELossless:
        dataset.compress(syntax, generate_instance_uid=False)
    elif syntax and syntax.is_compressed:
        encode = {
            uid.JPEG2000Lossless: lambda frame: imagecodecs.jpeg2k_encode(frame, codecformat="j2k", reversible=True),
            uid.JPEGLSLossless: lambda frame: imagecodecs.jpegls_encode(frame.view(np.uint16)),
            uid.JPEGLosslessSV1: lambda frame: imagecodecs.jpeg8_encode(
                frame.view(np.uint16), lossless=True, predictor=1, bitspersample=16
            ),
        }[syntax]
        frames = pixels.reshape(-1, *pixels.shape[-2:])
        dataset.PixelData = encaps.encapsulate([bytes(encode(frame)) for frame in frames])
        dataset["PixelData"].VR = "OB"
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = pixels.byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
