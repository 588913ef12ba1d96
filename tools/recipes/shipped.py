"""Every bundle in `bundles/`: those for everyday use, and the papers' fourteen."""

from shared_networks.datasets.planning.training import fast_training, growing_patches
from shared_networks.recipe import Augment, Credits, Inference, Profile, Recipe, Search, Site, Split, Structure, Task
from tools.recipes.abdomen import ABDOMEN
from tools.recipes.heart import HEART, TRAINED_PROFILE
from tools.recipes.networks import LIGHT, network
from tools.recipes.papers import LHUNET_PAPER, PAPER_RECIPES

_FAST = fast_training(batch_size=2, thick_slices=False, mirror_axes=(2,))
# A long run on so few voxels overfits, so this one has more augmentation, weight decay and averaging.
_REGULARISED = _FAST.but(
    optimiser=_FAST.optimiser.but(weight_decay=0.15),
    augmentation=(
        # The two labels mostly meet in a coronal plane, which only a turn about y keeps.
        Augment(kind="rotate", probability=0.7, range=(-20, 20), axes=(1,)),
        Augment(kind="rotate", probability=0.3, range=(-10, 10), axes=(0, 2)),
        *(Augment(kind="scale", probability=0.5, range=(0.85, 1.18), axes=axes) for axes in ((0,), (1,), (2,))),
        Augment(kind="mirror", probability=0.5, axes=(2,)),
        Augment(kind="noise", probability=0.3, range=(0, 0.15)),
        Augment(kind="blur", probability=0.15, range=(0.5, 1)),
        Augment(kind="brightness", probability=0.5, range=(0.75, 1.3)),
        Augment(kind="shift", probability=0.3, range=(-0.2, 0.2)),
        Augment(kind="gamma", probability=0.5, range=(0.7, 1.5)),
    ),
    average_share=0.25,
)

HIPPOCAMPUS = Recipe(
    name="lhunet_hippocampus",
    description="LHU-Net for segmenting the anterior and posterior hippocampus in a small crop of a T1-weighted MRI.",
    task=Task(
        modality="MR",
        channels=("T1",),
        structures=(Structure(value=1, name="anterior"), Structure(value=2, name="posterior")),
        spacing_mm=(1, 1, 1),
    ),
    profile=Profile(
        spacing_mm=((1, 1, 1), (1, 1, 1)),
        extent_mm=((24, 40, 31), (47, 59, 43)),
        volumes_ml=((1.054, 2.593), (0.993, 2.169)),
        enclosed=True,
        whole_scan_bundle="lhunet_hippocampus_head",
    ),
    network=network(
        "LHUNet",
        1,
        3,
        (32, 32, 32),
        widths=[8, 16, 32, 48, 64],
        strides=[2, 2, 2, 1],
        **LIGHT,
    ),
    split=Split(count=10, numbers_per_patient=2),
    training=_REGULARISED,
    inference=Inference(mirror_axes=(2,), largest_component=True),  # a crop holds one hippocampus
    credits=Credits(
        dataset="Medical Segmentation Decathlon, Task04 (hippocampus)",
        source="Vanderbilt University Medical Center (Antonelli et al., Nature Communications 13:4128, 2022)",
        terms="CC BY-SA 4.0",
        references=(LHUNET_PAPER,),
        limits=(
            "The scan must be a crop of about 35×50×35 mm around one hippocampus. For a whole head, use "
            "lhunet_hippocampus_head.",
            "All training scans are from one centre.",
        ),
    ),
)

HIPPOCAMPUS_HEAD = HIPPOCAMPUS.but(
    name="lhunet_hippocampus_head",
    description="LHU-Net for segmenting the left and right hippocampus in a T1-weighted head, with or without skull.",
    search=Search(
        subject="T1-weighted head",
        template="template/icbm152_3mm.nii.gz",
        # The middle of the box around the mask that the weights give the template, which is symmetric.
        sites=(Site(name="left", centre_mm=(-25, -23.5, -13)), Site(name="right", centre_mm=(25, -23.5, -13))),
        crop_size=(40, 50, 32),
        levels=(-2.22, -0.59, 1.25),  # the mean over Task04
        smoothing=0.5,
        crop_bundle=HIPPOCAMPUS.name,
    ),
    tables=("Asymmetryd",),
    weights_from=HIPPOCAMPUS.name,
    inference=Inference(overlap=0.375),  # four windows cover a crop
    credits=HIPPOCAMPUS.credits.but(
        limits=(
            "Left and right are the header's. A scan that was stored mirrored cannot be told from its anatomy.",
            "The outline is the Decathlon's. Do not compare its volumes with those of another tool or protocol.",
            "All training scans are of adults, from one centre.",
        )
    ),
)

_PAPERS_ACDC = PAPER_RECIPES["lhunet_acdc"]
_UPRIGHT = fast_training(batch_size=2, thick_slices=True, mirror_axes=()).but(keep="best_dice")
# The shipped weights take three runs: upright hearts, then every pose (fast_cpu.json), then mostly upright ones.
_ACDC_RUNS = {
    "pretrain_cpu.json": _UPRIGHT.but(early_patches=growing_patches(_PAPERS_ACDC.network)),
    "finish_cpu.json": _UPRIGHT.but(
        optimiser=_UPRIGHT.optimiser.but(learning_rate=0.003),
        augmentation=(
            *_UPRIGHT.augmentation,
            Augment(kind="rotate", probability=0.15, range=(-90, 90), axes=(0,)),
            Augment(kind="mirror", probability=0.12),
        ),
        average_share=0.2,
    ),
}

# It ships with weights, so it knows their training data's volumes, and cleans up as that data allows.
ACDC = _PAPERS_ACDC.but(
    overlays=_ACDC_RUNS,
    credits=_PAPERS_ACDC.credits.but(
        limits=(
            *_PAPERS_ACDC.credits.limits,
            "The slice at the heart's base may be wrongly filled or left empty. On the 10 validation patients, the "
            "left ventricle's ejection fraction is off by 2.3 points on average, and by 9.9 at worst.",
        )
    ),
    profile=TRAINED_PROFILE,
    inference=Inference(largest_component=True),
)

RECIPES: dict[str, Recipe] = {
    recipe.name: recipe for recipe in (ABDOMEN, HEART, HIPPOCAMPUS, HIPPOCAMPUS_HEAD, *PAPER_RECIPES.values(), ACDC)
}
