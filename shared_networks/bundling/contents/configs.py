"""A recipe as MONAI configs. They hold values and references; the logic is in the components that they name."""

import json
import re
from collections.abc import Sequence
from typing import Any

from shared_networks.datasets.planning.training import fast_training, growing_patches
from shared_networks.engines.export.monai_arguments import monai_export_arguments
from shared_networks.recipe import Inference, Network, Profile, Recipe, Search, Task, Training
from shared_networks.values import escaped

Config = dict[str, Any]

FACTS = ("task", "profile", "patch_size", "network_def")  # what train.json states, and inference.json repeats
_SEEDING = "$torch.manual_seed(@seed)"
_COPIED = f"Edit {', '.join(FACTS)} in train.json. They are copied here when a run's weights become the bundle's."

LOGGING = """\
[loggers]
keys=root,leanseg

[handlers]
keys=console

[formatters]
keys=plain

[logger_root]
level=WARNING
handlers=console

[logger_leanseg]
qualname=shared_networks
level=INFO
handlers=console
propagate=0

[handler_console]
class=StreamHandler
formatter=plain
args=(sys.stderr,)

[formatter_plain]
format=%(message)s
"""


def configs_of(recipe: Recipe) -> dict[str, Config]:
    """By file name."""
    configs = {
        "train.json": _train(recipe),
        "evaluate.json": _evaluate(recipe),
        "multi_gpu_train.json": {"train#trainer#distributed": True},
        "inference.json": _searching(_inference(recipe), recipe.search) if recipe.search else _inference(recipe),
        "inference_trt.json": {"device": "cuda", "engine": "tensorrt"},
        "export_trt.json": monai_export_arguments((len(recipe.task.channels), *recipe.network.patch_size)),
    }
    if recipe.paper:
        configs["fast.json"] = _fast(recipe)
        if recipe.network.target == "shared_networks.LHUNet":
            configs["fast_cpu.json"] = _fast(recipe, batch_size=2, early_patches=growing_patches(recipe.network))
    return configs | {name: _overlay(recipe, training) for name, training in recipe.overlays.items()}


def readable(config: Any) -> str:
    """Indented JSON, with each list of numbers on one line."""
    text = json.dumps(config, indent=2)
    return re.sub(r"\[\n[-\d\s.,e]+\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def facts_of(task: Task, profile: Profile | None, network: Network) -> Config:
    arguments, patch = escaped(network.arguments), list(network.patch_size)
    shared = {"patch_size": "@patch_size"} if arguments.get("patch_size") == patch else {}
    network_def = {"_target_": network.target, **arguments, **shared}
    return dict(zip(FACTS, (task.to_config(), profile and profile.to_config(), patch, network_def), strict=True))


def table_part(name: str) -> Config:
    return _ours(name, "task")


def _ours(target: str, *ids: str, **arguments: Any) -> Config:
    """A component. Each of `ids` is an argument that takes the top-level value of the same name."""
    return {"_target_": f"shared_networks.{target}", **{key: f"@{key}" for key in ids}, **arguments}


def _compose(*transforms: Config) -> Config:
    return {"_target_": "Compose", "transforms": list(transforms)}


def _head(recipe: Recipe, **options: Any) -> Config:
    """The options come first, for whoever opens the file."""
    return {
        "bundle_root": ".",
        "dataset_dir": None,
        **options,
        "device": "$torch.device('cuda' if torch.cuda.is_available() else 'cpu')",
        "imports": ["$import torch"],
        **facts_of(recipe.task, recipe.profile, recipe.network),
    }


def _segmenting_options(recipe: Recipe, settings: Inference) -> Config:
    return {
        "weights": None,
        "overlap": settings.overlap,
        "blend": settings.blend,
        "mirror": bool(settings.mirror_axes),
        "mirror_axes": list(settings.mirror_axes or recipe.training.mirror_axes),
        "largest_component": settings.largest_component,
        "skip_air": True,
        "whole_windows": False,
        "engine": "auto",
        "precision": "auto",
    }


def _segmenting(prefix: str, data: Any, network: Config, tables: Sequence[str] = ()) -> Config:
    """The components that segment a list of scans. `prefix` is the id of the section that will hold them."""
    shared = ("overlap", "blend", "mirror", "mirror_axes", "skip_air", "whole_windows", "engine", "precision")
    own = {key: f"@{prefix}{key}" for key in ("dataset", "network", "inferer", "postprocessing")}
    return {
        "network": network,
        "preprocessing": _compose(
            _ours("ReadScand", "task", "profile"), _ours("PrepareScand", "task", "profile", "device")
        ),
        "dataset": {"_target_": "Dataset", "data": data, "transform": f"@{prefix}preprocessing"},
        "inferer": _ours("StreamingInferer", "task", *shared, "bundle_root", "outputs", roi_size="@patch_size"),
        "postprocessing": _compose(
            _ours("RestoreMaskd", "task", "profile", "largest_component"),
            *map(table_part, tables),
            _ours("SaveMaskd", "task", "outputs"),
        ),
        "handlers": [],
        "evaluator": _ours(
            "FolderEvaluator",
            "device",
            "task",
            "outputs",
            "mirror",
            "mirror_axes",
            **own,
            name="@_meta_#name",
            version="@_meta_#version",
            val_handlers=f"@{prefix}handlers",
        ),
    }


def _inference(recipe: Recipe) -> Config:
    files = {"probabilities": False, "slicer": False, "dicom_seg": False, "report": True, "overwrite": False}
    options = _segmenting_options(recipe, recipe.inference)
    network = _ours("load_weights", "task", "bundle_root", "weights", "ensemble", network="@network_def")
    return {
        "_desc_": _COPIED,
        **_head(recipe, output_dir="$str(@bundle_root) + '/eval'", **files, ensemble=False, **options),
        "outputs": _ours("Outputs.from_options", "output_dir", *files),
        **_segmenting("", _ours("list_scans", "dataset_dir", "task", "outputs"), network, recipe.tables),
        "run": ["$@evaluator.run()"],
    }


def _searching(inference: Config, search: Search) -> Config:
    """The weights and the inferer keep the crops' task. Every other part is about the whole scan."""
    whole = json.loads(re.sub(r'"@(task|profile)"', r'"@scan_\1"', json.dumps(inference)))
    whole["network"] = inference["network"]
    whole["inferer"] = inference["inferer"] | _ours("LocatingInferer", "search")
    derived = {"scan_task": "$@search.task_of(@task)", "scan_profile": "$@search.profile_of(@profile)"}
    entries, place = list(whole.items()), list(whole).index("outputs")
    return dict([*entries[:place], ("search", search.to_config()), *derived.items(), *entries[place:]])


def _train(recipe: Recipe) -> Config:
    options = {"minutes": None, "steps": None, "fold": 0, "seed": 0, "initial_weights": None, "overwrite": False}
    options |= {"checkpoint_seconds": 30}
    head = _head(recipe, **options, epochs=None)
    head["network_def"]["_requires_"] = _SEEDING
    preprocessing = _compose(_ours("ReadCased", "task"), _ours("PrepareScand", "task", "profile"))
    return {
        **head,
        "split": recipe.split.to_config(),
        "training": recipe.training.to_config(),
        "network": "@network_def",
        "loss": _ours("DiceCrossEntropy", settings="$@training.loss"),
        "optimizer": _ours("make_optimizer", "network", settings="$@training.optimiser"),
        "lr_scheduler": _ours("WarmUpDecay", "optimizer", settings="$@training.optimiser"),
        "cases": _ours("LabelledData", "dataset_dir", "task", "split", "fold"),
        "train": {
            "preprocessing": preprocessing,
            "random_transforms": [_ours("Augmentation", steps="$@training.augmentation")],
            "dataset": _ours(
                "CachedCases", "task", "bundle_root", data="$@cases.train", transform="@train#preprocessing"
            ),
            "inferer": {"_target_": "SimpleInferer"},
            "handlers": [],
            "trainer": _ours(
                "Trainer",
                *("device", "bundle_root", "network", "task", "training", "split", "patch_size", *options),
                max_epochs="@epochs",
                loss_function="@loss",
                optimizer="@optimizer",
                lr_scheduler="@lr_scheduler",
                random_transforms="@train#random_transforms",
                dataset="@train#dataset",
                inferer="@train#inferer",
                validator="@validate#evaluator",
                distributed=False,
                problems="$@cases.problems",
                train_handlers="@train#handlers",
                card=_ours("CardWriter", "bundle_root"),
            ),
        },
        "validate": {
            "preprocessing": "@train#preprocessing",
            "dataset": {"_target_": "Dataset", "data": "$@cases.validation", "transform": "@validate#preprocessing"},
            "inferer": _ours("StreamingInferer", "task", roi_size="@patch_size", engine="torch", precision="fp32"),
            "postprocessing": None,
            "key_metric": {"dice": _ours("StructureDice", "task")},
            "additional_metrics": None,
            "handlers": [],
            "evaluator": _ours(
                "Validator",
                *("device", "network", "task", "training"),
                dataset="@validate#dataset",
                inferer="@validate#inferer",
                postprocessing="@validate#postprocessing",
                key_val_metric="@validate#key_metric",
                additional_metrics="@validate#additional_metrics",
                loss_function="@loss",
                val_handlers="@validate#handlers",
            ),
        },
        "initialize": [_SEEDING],  # for a network_def of the user's, which does not ask for it
        "run": ["$@train#trainer.run()"],
    }


def _evaluate(recipe: Recipe) -> Config:
    """An overlay on train.json. A paper's bundle segments as the paper did for its table."""
    paper = recipe.paper
    network = _ours(
        "load_fold_weights",
        "task",
        "bundle_root",
        "fold",
        "weights",
        network="@network_def",
        held_out="$@cases.held_out",
    )
    return {
        "output_dir": "$str(@bundle_root) + '/eval/fold_' + str(@fold)",
        "protocol": "leanseg",
        "scored_values": list(paper.scored_values) if paper else [],
        **_segmenting_options(recipe, paper.inference if paper else recipe.inference),
        "skip_air": not paper,
        "whole_windows": bool(paper),
        "outputs": _ours("Outputs.from_options", "overwrite", output_dir="$str(@output_dir) + '/masks'", report=False),
        "validate": _segmenting("validate#", "$@cases.held_out", network),
        "scorer": _ours(
            "Scorer",
            "protocol",
            "scored_values",
            evaluator="@validate#evaluator",
            problems="$@cases.problems",
            notes="$@cases.notes",
        ),
        "run": ["$@scorer.run()"],
    }


def _fast(recipe: Recipe, **changes: Any) -> Config:
    """A paper has test cases to score, so validation is free to choose the checkpoint."""
    training = fast_training(
        batch_size=recipe.training.batch_size,
        thick_slices=recipe.task.spacing_mm[0] >= 2 * recipe.task.spacing_mm[1],
        mirror_axes=(),
        head_weights=recipe.training.loss.head_weights,
        any_pose=recipe.task.slices_first,
    )
    return _overlay(recipe, training.but(keep="best_dice", **changes))


def _overlay(recipe: Recipe, training: Training) -> Config:
    """Laid over train.json: the same network, data and split, with another recipe."""
    spare = {} if recipe.split.by == "shuffle" else {"split#spare_validation": True}
    return {"epochs": None, **spare, "training": training.to_config()}
