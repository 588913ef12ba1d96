"""Larger recipes for `lhunet_abdomen` and `lhunet_heart`, sized for some minutes on a GPU. Neither has been trained.

python -m tools.recipes.for_gpu OUT
leanseg train OUT/NAME DATA --minutes 10
leanseg train OUT/NAME DATA --minutes 8 --fold 1 --initial_weights OUT/NAME --overwrite True
"""

import sys
from pathlib import Path

from shared_networks.bundling.write import write_bundle
from shared_networks.datasets.planning.training import fast_training
from shared_networks.recipe import Augment, Axes, Fold, Split
from tools.recipes import abdomen, heart
from tools.recipes.networks import HALVE, IN_PLANE, LIGHT, network
from tools.recipes.papers import PAPER_RECIPES

_FAST = fast_training(batch_size=2, thick_slices=True, mirror_axes=())
_LONG = _FAST.but(optimiser=_FAST.optimiser.but(learning_rate=0.006, weight_decay=0.1), average_share=0.1)
_PLANE: Axes = (1, 2)


def _held_out_then_all(*numbers: int) -> Split:
    """Fold 0 holds these patients out, for a fair score. Fold 1 then trains on everyone."""
    return Split(by="number", folds=(Fold(validation=numbers), Fold()))


ABDOMEN = abdomen.ABDOMEN.but(
    task=abdomen.ABDOMEN.task.but(spacing_mm=(3, 1.6, 1.6)),
    network=network(
        "LHUNet", 1, 9, (48, 128, 128), widths=[16, 16, 32, 48, 48, 56], strides=[IN_PLANE, *[HALVE] * 4], **LIGHT
    ),
    split=_held_out_then_all(9, 26, 31),
    training=_LONG.but(
        augmentation=(
            Augment(kind="rotate", probability=0.6, range=(-25, 25), axes=(0,)),
            Augment(kind="rotate", probability=0.3, range=(-12, 12), axes=_PLANE),
            Augment(kind="scale", probability=0.6, range=(0.8, 1.25)),
            *(Augment(kind="scale", probability=0.4, range=(0.85, 1.18), axes=a) for a in ((0,), (1,), (2,))),
            Augment(kind="warp", probability=0.6, range=(4, 22)),
            Augment(kind="enhancement", probability=0.35, range=(0, 1)),
            Augment(kind="curve", probability=0.6, range=(0, 0.8)),
            Augment(kind="gamma", probability=0.2, range=(0.7, 1.5)),
            Augment(kind="bias", probability=0.15, range=(0, 0.2)),
            Augment(kind="low_resolution", probability=0.15, range=(0.5, 1)),
            Augment(kind="blur", probability=0.1, range=(0.5, 1), axes=_PLANE),
            Augment(kind="noise", probability=0.25, range=(0, 0.25)),
            Augment(kind="brightness", probability=0.2, range=(0.8, 1.25)),
        ),
    ),
)

HEART = heart.HEART.but(
    task=heart.HEART.task.but(spacing_mm=(10, 1.4, 1.4)),
    credits=PAPER_RECIPES["lhunet_acdc"].credits,  # the shipped card's figures are for other weights
    network=network(
        "LHUNet",
        1,
        4,
        (12, 160, 160),
        widths=[8, 16, 32, 48, 48, 56],
        strides=[IN_PLANE, IN_PLANE, IN_PLANE, HALVE, HALVE],
        in_plane_levels=3,
        **LIGHT,
    ),
    split=_held_out_then_all(16, 18, 26, 28, 41, 44, 63, 71, 83, 98),
    training=_LONG.but(
        batch_size=6,
        foreground_share=0.67,
        augmentation=(
            Augment(kind="rotate", probability=0.8, range=(-90, 90), axes=(0,)),
            Augment(kind="mirror", probability=0.5),
            Augment(kind="scale", probability=0.6, range=(0.75, 1.35), axes=_PLANE),
            Augment(kind="warp", probability=0.35, range=(2, 12), axes=_PLANE),
            Augment(kind="bias", probability=0.4, range=(0, 0.6)),
            Augment(kind="curve", probability=0.3, range=(0, 0.7)),
            Augment(kind="gamma", probability=0.3, range=(0.65, 1.5)),
            Augment(kind="low_resolution", probability=0.15, range=(0.55, 1), axes=_PLANE),
            Augment(kind="blur", probability=0.1, range=(0.5, 1), axes=_PLANE),
            Augment(kind="noise", probability=0.2, range=(0, 0.15)),
            Augment(kind="brightness", probability=0.4, range=(0.7, 1.4)),
            Augment(kind="shift", probability=0.3, range=(-0.25, 0.25)),
        ),
    ),
)

if __name__ == "__main__":
    for recipe in (ABDOMEN, HEART):
        write_bundle(recipe, Path(sys.argv[1], recipe.name))
