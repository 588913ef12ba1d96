"""What a finished run says about itself: the facts in `training.json`, and the stamp in its weights."""

import logging
from typing import TYPE_CHECKING, Any

import torch
from monai.inferers import SimpleInferer
from monai.transforms import RandFlipd

from shared_networks import __version__
from shared_networks.engines.processes import world_size
from shared_networks.inference.steps import is_random, meaning_of
from shared_networks.inference.weights_paths import MODEL
from shared_networks.training.loss import DiceCrossEntropy
from shared_networks.training.optimisers import WarmUpDecay
from shared_networks.training.run_folder import facts_of_weights

if TYPE_CHECKING:
    from shared_networks.training.trainer import Trainer

log = logging.getLogger(__name__)

LEARNED_DICE = 0.05  # a structure at or below this was never learned


def replaced_parts(trainer: "Trainer") -> dict[str, str]:
    """The class of each part that is not the recipe's own."""
    optimizer = trainer.config.arguments_of(trainer.optimizer).get("_target_", "shared_networks.make_optimizer")
    random_steps = [step for step in trainer.draws.steps if is_random(step)] or trainer.draws.on_patches
    parts: dict[str, list[Any]] = {
        "loss": [] if isinstance(trainer.loss_function, DiceCrossEntropy) else [trainer.loss_function],
        "optimizer": [] if optimizer == "shared_networks.make_optimizer" else [trainer.optimizer],
        "lr_scheduler": [each for each in trainer.schedulers if not isinstance(each, WarmUpDecay)],
        "inferer": [] if type(trainer.inferer) is SimpleInferer else [trainer.inferer],
        "random_transforms": random_steps,
    }
    return {name: ", ".join(type(each).__name__ for each in found) for name, found in parts.items() if found}


def unlearned(trainer: "Trainer") -> list[str]:
    scores = trainer.progress.best.get("dice_by_structure", {})
    return [
        structure.name
        for index, structure in enumerate(trainer.task.structures, 1)
        if scores.get(structure.name, 1) <= LEARNED_DICE or index not in trainer.draws.classes_present
    ]


def stamp_of_run(trainer: "Trainer") -> dict[str, Any]:
    mirrored: set[int] = {axis for step in trainer.draws.augmentation if step.kind == "mirror" for axis in step.axes}
    for flip in (step.flipper.spatial_axis for step in trainer.draws.steps if isinstance(step, RandFlipd)):
        mirrored |= {flip} if isinstance(flip, int) else set()
    return {
        "trained_on": sorted({*trainer.image_keys["train"], *trainer.seen_before}),
        "chosen_on": trainer.image_keys["validation"] if _was_chosen(trainer) else [],
        "mirror_axes": sorted(mirrored),
        "preprocessing": meaning_of(trainer.draws.preprocessing, trainer.config),
        "unlearned": unlearned(trainer),
    }


def facts_of_run(trainer: "Trainer") -> dict[str, Any]:
    device, threads, parts = trainer.state.device, torch.get_num_threads(), replaced_parts(trainer)
    own = (trainer.bundle_root.resolve(), (trainer.bundle_root / MODEL).resolve())
    carries_on = any(path.resolve() in own for path in trainer.starting_weights)
    used = trainer.training.but(augmentation=trainer.draws.augmentation, epochs=trainer.epochs)
    unused = {fact for fact, part in (("loss", "loss"), ("optimiser", "optimizer")) if part in parts}
    seen = not {*trainer.seen_before, *trainer.image_keys["train"]}.isdisjoint(trainer.image_keys["validation"])
    return {
        "versions": {"leanseg": __version__, "torch": str(torch.__version__)},
        "hardware": torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{threads} CPU core{'s' * (threads > 1)}",
        "processes": world_size(),
        "precision": trainer.learner.precision,
        "budget": trainer.budget.model_dump(include={"minutes", "steps"}, exclude_none=True),
        "fold": trainer.fold,
        "seed": trainer.seed,
        "fine_tuned": bool(trainer.starting_weights),
        "earlier": facts_of_weights(trainer.bundle_root) if carries_on else {},
        "steps": trainer.progress.step,
        "minutes": round(trainer.clock() / 60, 2),
        "cases": {role: len(keys) for role, keys in trainer.image_keys.items()},
        "validation": trainer.progress.best,
        "validation_flatters": _was_chosen(trainer) or seen,
        "unlearned": unlearned(trainer),
        "split": trainer.split.model_dump(mode="json"),
        "training": used.model_dump(mode="json", exclude=unused),
        "replaced_parts": parts,
    }


def _was_chosen(trainer: "Trainer") -> bool:
    """Whether the validation cases had a say: these are not the weights that the run would have ended with anyway."""
    progress = trainer.progress
    steered = any(isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau) for each in trainer.schedulers)
    return bool(progress.best) and (progress.best["step"] != progress.step or progress.share < 1 or steered)
