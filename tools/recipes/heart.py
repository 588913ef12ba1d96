"""`lhunet_heart`: what `leanseg new` plans for ACDC on a CPU, trained on with a patch that holds a whole stack."""

from shared_networks.datasets.planning.training import fast_training, for_other_scanners
from shared_networks.recipe import Augment, Inference, Recipe, Split
from tools.recipes.networks import IN_PLANE, LIGHT, network
from tools.recipes.papers import ACDC_PROFILE, PAPER_RECIPES

_PAPERS = PAPER_RECIPES["lhunet_acdc"]
_FAST = fast_training(batch_size=2, thick_slices=True, mirror_axes=(), any_pose=True)
_PLANNED = _FAST.but(augmentation=(*_FAST.augmentation, *for_other_scanners("MR", (1, 2))))
# For runs that carry on from the planned one. They see the heart more often, and in more shapes.
_LONGER = _PLANNED.but(
    batch_size=3,
    foreground_share=0.67,
    optimiser=_PLANNED.optimiser.but(learning_rate=0.007),
    augmentation=(*_PLANNED.augmentation, Augment(kind="warp", probability=0.25, range=(0, 10), axes=(1, 2))),
    average_share=0.1,
)

TRAINED_PROFILE = ACDC_PROFILE.but(volumes_ml=((10.3, 294.3), (32.6, 298.3), (19.4, 374.4)))

HEART = Recipe(
    name="lhunet_heart",
    description="LHU-Net for the ventricles, the myocardium and the ejection fraction in a short-axis cine MRI.",
    task=_PAPERS.task.but(axes="SAR", spacing_mm=(10, 1.5234, 1.5234), resample="in_plane", crop_to_nonzero=False),
    profile=TRAINED_PROFILE,
    network=network(
        "LHUNet", 1, 4, (10, 96, 96), widths=[8, 16, 32, 48, 48, 64], strides=[IN_PLANE] * 5, in_plane_levels=3, **LIGHT
    ),
    split=Split(count=10),
    training=_PLANNED,
    overlays={"longer_cpu.json": _LONGER},
    inference=Inference(mirror_axes=(1, 2), largest_component=True),
    tables=_PAPERS.tables,
    credits=_PAPERS.credits.but(
        limits=(
            *_PAPERS.credits.limits,
            "The slice at the heart's base may be wrongly filled or left empty. On the 10 validation patients, the "
            "left ventricle's ejection fraction is off by 1.8 points on average, and by 7.2 at worst. Run as cines, "
            "they are off by 2.4 and 7.7. Those patients also chose the network and the mirroring, so their scores "
            "may flatter.",
            "The first run above had the planned patch, of 7 slices.",
        )
    ),
)
