"""`lhunet_abdomen`: what `leanseg new` plans for BTCV on a CPU, with a profile that fits any CT of the trunk."""

from shared_networks.datasets.layouts import published
from shared_networks.datasets.planning.training import fast_training, for_other_scanners
from shared_networks.recipe import Credits, Inference, Intensity, Profile, Recipe, Structure, Task
from tools.recipes.networks import HALVE, LIGHT, network
from tools.recipes.papers import LHUNET_PAPER

_FAST = fast_training(batch_size=2, thick_slices=False, mirror_axes=())
_PLANNED = _FAST.but(augmentation=(*_FAST.augmentation, *for_other_scanners("CT", (0, 1, 2))))
# For runs that carry on from the planned one. Organs' brightness shifts further, as in scans without contrast.
_LONGER = _PLANNED.but(
    optimiser=_PLANNED.optimiser.but(learning_rate=0.006),
    augmentation=tuple(
        step.but(range=(0, 1.3)) if step.kind == "enhancement" else step for step in _PLANNED.augmentation
    ),
    average_share=0.1,
)

ABDOMEN = Recipe(
    name="lhunet_abdomen",
    description="LHU-Net for segmenting 8 abdominal organs in a CT of the abdomen or of the whole trunk.",
    task=Task(
        modality="CT",
        channels=("CT",),
        structures=tuple(
            Structure(value=value, name=published.BTCV.label_names[value]) for value in (1, 2, 3, 4, 6, 7, 8, 11)
        ),
        spacing_mm=(3, 2.61, 2.61),
        # The training scans were clipped to -125..275 HU, so the clip must lie within that.
        intensity=Intensity(rule="fixed", clip=(-125, 270.3), mean=78.1, deviation=58.09),
    ),
    # Wider than the training scans: any slab or trunk will do, and an organ may be out of view or cut short.
    profile=Profile(
        spacing_mm=((0.5, 0.5, 0.5), (5, 2.61, 2.61)),
        extent_mm=((40, 200, 250), (1300, 500, 500)),
        volumes_ml=tuple((0, most) for most in (3090, 260, 253, 81, 2502, 994, 283, 116)),
    ),
    network=network(
        "LHUNet", 1, 9, (40, 48, 48), widths=[12, 16, 32, 48, 64], strides=[*[HALVE] * 3, [1, 1, 1]], **LIGHT
    ),
    training=_PLANNED,
    overlays={"longer_cpu.json": _LONGER},
    inference=Inference(largest_component=True),
    credits=Credits(
        dataset="Multi-Atlas Labeling Beyond the Cranial Vault (BTCV), 14 scans at about 1.5 mm in plane",
        source="Vanderbilt University Medical Center (Landman et al., MICCAI 2015)",
        terms="for research only, as the challenge requires",
        references=(LHUNET_PAPER,),
        limits=(
            "Just 14 scans of one centre trained it, all with contrast.",
            "The pancreas and the gallbladder are unreliable. On one CT of another centre, against another model's "
            "labels, the pancreas was missed (Dice 1), while the other organs scored 90 to 98. That CT, in the "
            "picture, is a test file of TotalSegmentator (Apache License 2.0).",
            "An organ that is out of view or was removed raises no flag. Nor, then, does one that was missed.",
        ),
    ),
)
