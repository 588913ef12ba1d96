"""From a checked dataset to a recipe, with the reason for each choice."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from shared_networks.datasets.case import Dataset
from shared_networks.datasets.checks import CaseFacts
from shared_networks.datasets.patients import person_of
from shared_networks.datasets.planning.network import affordable_spacing, plan_network
from shared_networks.datasets.planning.poses import comes_in_any_pose, mirroring
from shared_networks.datasets.planning.training import UNETRPP_HEAD_WEIGHTS, fast_training, for_other_scanners
from shared_networks.errors import InputError
from shared_networks.recipe import Credits, Inference, Intensity, Network, Profile, Recipe, Split, Structure, Task
from shared_networks.scans.geometry.orientation import THICK, Orientation, slice_axis
from shared_networks.scans.guards import FLAGGED_STRAYS
from shared_networks.scans.hounsfield import LOWEST_HU
from shared_networks.scans.labels.structures import some

MOST_STRUCTURES = 255
FEWEST_TO_SHOW_ONE_PART = 20  # patients
_HEART = {"left ventricle", "myocardium", "right ventricle"}


def plan(
    name: str,
    dataset: Dataset,
    facts: Sequence[CaseFacts],
    modality: Literal["CT", "MR"],
    kind: str,
    hardware: str,
    like: tuple[Task, Network] | None = None,
) -> tuple[Recipe, list[str]]:
    """`like` is a trained bundle's task and network, which are kept so that its weights fit."""
    per_patient = dataset.numbers_per_patient or 1
    patients = len({person_of(fact.case.patient, per_patient) for fact in facts})
    if patients < 2:
        raise InputError("The dataset has one patient. Training needs at least two, so that one can validate.")
    task, reasons = _task(dataset, facts, modality)
    if like:
        if like[0].modality != modality or len(like[0].channels) != len(task.channels):
            raise InputError(
                f"The bundle to start from takes {len(like[0].channels)} {like[0].modality} channel(s), but the "
                f"dataset has {len(task.channels)} of {modality}. Choose another, or leave out --start_from."
            )
        task = like[0].but(channels=task.channels, structures=task.structures, regions=task.regions)
        reasons = ["Spacing, intensity rule, patch and network: those of the bundle to start from, so its weights fit."]
    else:
        task = _affordable(task, facts, hardware, reasons)
    profile, shapes = measure(facts, task)
    classes = len(task.label_values)
    if like:
        network = like[1].but(arguments=like[1].arguments | {"out_channels": classes})
    else:
        typical = np.percentile(shapes, 75, axis=0)
        network = plan_network(kind, hardware, typical.tolist(), task.spacing_mm, len(task.channels), classes)
        reasons.append(
            f"Patch {_times(network.patch_size)} and the network's widths: sized for a "
            f"{hardware.upper()}, and for scans of about {_times(typical.round())} voxels."
        )
    mirror_axes, why = mirroring(facts, task)
    if any_pose := comes_in_any_pose(facts, task):
        why = "Poses: the slices are thick and may lie any way, so they are turned through every angle, and mirrored."
    split = Split(
        count=len(facts[0].case.roles) or min(patients, 10 if patients >= 50 else 5), numbers_per_patient=per_patient
    )
    training = fast_training(
        batch_size=2 if hardware == "cpu" else int(np.clip(2_200_000 // np.prod(network.patch_size), 2, 8)),
        thick_slices=task.slices_first,
        mirror_axes=mirror_axes,
        head_weights=UNETRPP_HEAD_WEIGHTS if network.target.endswith("UNETRPP") else (1.0,),
        any_pose=any_pose,
    )
    varied = for_other_scanners(modality, (1, 2) if task.slices_first else (0, 1, 2))
    training = training.but(augmentation=(*training.augmentation, *varied))
    reasons += [
        why,
        f"Batch {training.batch_size}. {split.count} folds of whole patients: {patients} in {len(facts)} cases.",
    ]
    one_part = patients >= FEWEST_TO_SHOW_ONE_PART and max(fact.stray_share for fact in facts) <= FLAGGED_STRAYS
    if one_part:
        reasons.append("Clean-up: each structure keeps its largest part, since every label has it in one piece.")
    if is_heart := task.slices_first and {name.casefold() for name in task.label_names.values()} >= _HEART:
        reasons.append("Table: these are stacks through the ventricles, so `leanseg segment` also writes cardiac.csv.")
    title = f" Dataset: {dataset.name}." if dataset.name else ""
    recipe = Recipe(
        name=name,
        description=f"Segments {', '.join(task.label_names.values())} in {modality} scans.{title}",
        task=task,
        profile=profile,
        network=network,
        split=split,
        training=training,
        inference=Inference(largest_component=one_part),
        tables=("CardiacFunctiond",) if is_heart else (),
        credits=Credits(
            dataset=dataset.name or "An unnamed dataset", source=dataset.source or "", terms=dataset.terms or ""
        ),
    )
    return recipe, reasons


def _affordable(task: Task, facts: Sequence[CaseFacts], hardware: str, reasons: list[str]) -> Task:
    volumes = (
        [fact.voxel_counts[value] * fact.grid.voxel_ml for fact in facts if value in fact.voxel_counts]
        for value in task.label_values[1:]
    )
    smallest_ml = min(float(np.median(found)) for found in volumes if found)
    spacing = affordable_spacing(hardware, np.median(measure(facts, task)[1], 0).tolist(), task.spacing_mm, smallest_ml)
    if tuple(spacing) == task.spacing_mm:
        return task
    reasons[0] = (
        f"Spacing {_times(spacing)} mm: coarser than the median, {_times(task.spacing_mm)} mm, so that a "
        f"{hardware.upper()} learns sooner. The smallest structure, of {smallest_ml:.3g} mL, is ten voxels across."
    )
    is_thick = task.slices_first and spacing[0] >= THICK * spacing[1]
    return task.but(spacing_mm=spacing.tolist(), slices_first=is_thick, resample="in_plane" if is_thick else "linear")


def measure(facts: Sequence[CaseFacts], task: Task) -> tuple[Profile, np.ndarray]:
    """The dataset's profile, and each case's shape on the network's grid."""
    spacings, extents, shapes = [], [], []
    for fact in facts:
        orientation = Orientation.of(fact.grid, task.axes, task.slices_first)
        spacing, extent = orientation.measure(fact.grid)
        box = np.take([span.stop - span.start for span in fact.nonzero_box], orientation.order)
        spacings.append(spacing)
        extents.append(extent)
        shapes.append((box * spacing if task.crop_to_nonzero else extent) / task.spacing_mm)
    volumes = [
        [fact.voxel_counts.get(value, 0) * fact.grid.voxel_ml for value in task.label_values[1:]] for fact in facts
    ]
    spacing, extent, volume = (np.round([np.min(v, 0), np.max(v, 0)], 4) for v in (spacings, extents, volumes))
    profile = {"spacing_mm": spacing.tolist(), "extent_mm": extent.tolist(), "volumes_ml": volume.T.tolist()}
    return Profile.model_validate(profile), np.array(shapes)


def _task(dataset: Dataset, facts: Sequence[CaseFacts], modality: Literal["CT", "MR"]) -> tuple[Task, list[str]]:
    values = sorted({value for fact in facts for value in fact.voxel_counts} - {0})
    if not values:
        raise InputError("Every label is empty. Check that the label files hold the masks.")
    if values[0] < 0 or len(values) > MOST_STRUCTURES:
        raise InputError(
            f"The labels hold {len(values)} values from {values[0]} to {values[-1]}, but must mark up to "
            f"{MOST_STRUCTURES} structures with positive numbers. Check that images and labels are not swapped."
        )
    names = dataset.label_names or {value: f"label {value}" for value in values}
    empty = [name for value, name in names.items() if dataset.named_by_files and value not in values]
    names = {value: name for value, name in names.items() if value in values or not dataset.named_by_files}
    thick = [(fact.grid, axis) for fact in facts if (axis := slice_axis(fact.grid)) is not None]
    slices_first, axes = len(thick) > len(facts) / 2, "SAR"
    if slices_first:
        across = np.mean([np.abs(grid.affine[:3, axis]) / grid.spacing_mm[axis] for grid, axis in thick], 0)
        axes = ("RSA", "ASR", "SAR")[int(across.argmax())]
    spacings = [Orientation.of(fact.grid, axes, slices_first).measure(fact.grid)[0] for fact in facts]
    spacing = np.median(spacings, 0).round(4)
    kept = np.median(
        [np.prod([s.stop - s.start for s in fact.nonzero_box]) / np.prod(fact.grid.shape) for fact in facts]
    )
    masked = bool(kept < 0.75) and modality == "MR"
    if modality == "CT":
        sample = np.concatenate([fact.foreground_sample[0] for fact in facts]).astype(float)
        sample = sample[sample >= min(LOWEST_HU, sample.max())]  # a label may reach into the padding
        low, high = np.percentile(sample, (0.5, 99.5)).round(1)
        low, high = low - 50 * (high - low < 100), high + 50 * (high - low < 100)
        mean, deviation = round(sample.mean(), 2), round(max(sample.std(), (high - low) / 8), 2)
        others = np.flatnonzero(np.mean([fact.in_hounsfield for fact in facts], 0) < 0.5).tolist()
        intensity = Intensity(
            rule="fixed", clip=(low, high), mean=mean, deviation=deviation, zscored_channels=tuple(others)
        )
        why = (
            f"Intensity: CT, so every scan is clipped to the labelled voxels' {low:g} to {high:g} HU and scaled alike."
        )
    else:
        intensity = Intensity(rule="zscore_nonzero" if masked else "zscore")
        why = f"Intensity: MR, so each channel is z-scored{', within the scan less its zero background' * masked}."
    count = facts[0].channels
    task = Task(
        modality=modality,
        channels=dataset.channels or (("image",) if count == 1 else tuple(f"channel {i}" for i in range(count))),
        structures=tuple(Structure(value=value, name=name) for value, name in sorted(names.items())),
        regions=dataset.regions,
        axes=axes,
        slices_first=slices_first,
        spacing_mm=tuple(spacing.tolist()),
        resample="in_plane" if slices_first else "linear",
        crop_to_nonzero=masked,
        intensity=intensity,
    )
    slices = "; the slices are thick, so they are kept as they are" * slices_first
    left_out = [f"Left out, since they are empty in every case: {some(empty)}."] if empty else []
    return task, [f"Spacing {_times(spacing)} mm: the median{slices}.", why, *left_out]


def _times(values: Sequence[float] | np.ndarray) -> str:
    return "×".join(f"{value:.4g}" for value in values)
