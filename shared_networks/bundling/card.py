"""The model card. Its section on weights quotes `models/training.json`, and is rewritten when the weights change."""

import json
import re
from pathlib import Path
from typing import Any

from shared_networks.files import write_text
from shared_networks.inference.weights import MODEL
from shared_networks.recipe import Recipe
from shared_networks.training.run_folder import facts_of_weights

CARD = Path("docs/README.md")
OVERLAY = Path("docs/overlay.png")
_WEIGHTS = re.compile(r"(?ms)^## Weights\n.*?(?=^## )")


def card_of(recipe: Recipe, bundle_root: Path) -> str:
    task, credits, paper = recipe.task, recipe.credits, recipe.paper
    spacing = "×".join(f"{mm:g}" for mm in task.spacing_mm)
    lines = [
        f"# {_text(recipe.name)}\n",
        f"{_text(recipe.description)} **This is not a medical device.**\n",
        *(
            ["![A scan that it never saw, with this bundle's mask](overlay.png)\n"]
            if (bundle_root / OVERLAY).exists()
            else []
        ),
        "```sh\nleanseg segment BUNDLE SCANS OUT",
        "python -m monai.bundle run --config_file BUNDLE/configs/inference.json --bundle_root BUNDLE \\",
        "    --dataset_dir SCANS --output_dir OUT\n```\n",
        "| | |\n|---|---|",
        f"| Input | {task.modality}: {_text(', '.join(task.channels))} |",
        f"| Labels | {_text(', '.join(f'{value} {name}' for value, name in task.label_names.items()))} |",
        f"| Network | {_text(recipe.network.target.rpartition('.')[2])}, on patches of "
        f"{'×'.join(map(str, recipe.network.patch_size))} voxels of {spacing} mm, toward {task.axes} |\n",
        _weights_section(bundle_root),
        "## Data\n",
        " ".join(f"{_text(part).rstrip('.')}." for part in (credits.dataset, credits.source) if part),
        f"Terms of the data, and of weights trained on it: {_text(credits.terms) or 'not stated'}.\n",
    ]
    if paper:
        dice = f", and a mean Dice of {paper.dice:g}" if paper.dice else ""
        lines += [
            "## The paper\n",
            f"*{paper.title}*. The authors report {paper.parameters_m:g} M parameters, {paper.macs_g:g} G "
            f"multiply-accumulates a patch{dice}. `train.json` follows their recipe, and `evaluate.json` with "
            f"`--protocol {paper.protocol}` their scoring.\n",
            *(["Departures:\n", *(f"- {departure}" for departure in paper.departures), ""] if paper.departures else []),
            *([f"The authors' weights cannot be imported. {paper.import_problem}\n"] if paper.import_problem else []),
        ]
    limits = [
        *credits.limits,
        "Other scanners, protocols and patients than the dataset's are untested. Look at every mask.",
    ]
    return "\n".join([*lines, "## Limits\n", *(f"- {_text(limit)}" for limit in limits), ""])


def refresh_card(bundle_root: Path) -> None:
    if (card := bundle_root / CARD).exists():
        write_text(card, _WEIGHTS.sub(lambda _: _weights_section(bundle_root) + "\n", card.read_text(encoding="utf-8")))


class CardWriter:
    """A training handler that brings the card up to date when the run ends."""

    def __init__(self, bundle_root: Path | str) -> None:
        self.bundle_root = Path(bundle_root)

    def attach(self, engine: Any) -> None:
        from ignite.engine import Events

        engine.add_event_handler(Events.COMPLETED, lambda: refresh_card(self.bundle_root))


def _weights_section(root: Path) -> str:
    facts = facts_of_weights(root)
    if not (root / MODEL).exists():
        body = (
            "This bundle has **no weights**, and refuses to segment. Train it with `leanseg train BUNDLE DATA`, or, "
            "for a paper's bundle, take the authors' checkpoint with `leanseg import-weights CHECKPOINT BUNDLE`."
        )
    elif not facts:
        body = "`models/model.pt` was not made by this bundle's training or import, so nothing is known about it."
    elif "imported_sha256" in facts:
        body = f"Imported from the authors' checkpoint (SHA-256 `{facts['imported_sha256']}`), under its own terms."
    else:
        body = _trained(facts, root)
    return f"## Weights\n\n{body}\n"


def _trained(facts: dict[str, Any], root: Path) -> str:
    training, scores, runs = facts["training"], facts["validation"], [facts]
    while "training" in runs[0].get("earlier", {}):  # imported weights have no run
        runs.insert(0, runs[0]["earlier"])
    lines = [
        " ".join([*map(_summary, runs), "`models/training.json` has the whole recipe.\n"]),
        "```sh",
        *(_command(run, root) for run in runs),
        "```",
    ]
    if scores:
        chose = "" if training["keep"] == "last" else ", which also chose the checkpoint"
        rows = [f"| {_text(name)} | {100 * dice:.1f} |" for name, dice in scores["dice_by_structure"].items()]
        lines += [
            f"\nDice on {scores['cases']} validation cases{chose}, without mirroring or clean-up:\n",
            "| Structure | Dice |\n|---|--:|",
            *rows,
            f"| **Mean** | **{100 * scores['dice']:.1f}** |",
        ]
    return "\n".join(lines)


def _summary(run: dict[str, Any]) -> str:
    training, each = run["training"], f", in each of {run['processes']} processes" * (run["processes"] > 1)
    return (
        f"{'Fine-tuned' if run['fine_tuned'] else 'Trained'} on {run['cases']['train']} cases for {run['steps']:,} "
        f"steps of batch {training['batch_size']}, with {training['optimiser']['kind']} in {run['precision']}. That "
        f"took {run['minutes']:.1f} minutes on {run['hardware']}{each}."
    )


def _command(run: dict[str, Any], root: Path) -> str:
    options = run["budget"] | {name: run[name] for name in ("fold", "seed") if run[name]}
    configs = [path.name for path in sorted(root.glob("configs/*.json")) if _sets_recipe(path, run["training"])]
    words = ["leanseg train BUNDLE DATA"]
    words += [f"--overlay {configs[0]}"] if configs and "train.json" not in configs else []
    words += [f"--{name} {value}".removesuffix(".0") for name, value in options.items()]
    words += ["--initial_weights BUNDLE --overwrite True"] * bool(run.get("earlier"))
    words += ["# with further options that changed the recipe"] * (not configs)
    return " ".join(words)


def _sets_recipe(config: Path, training: dict[str, Any]) -> bool:
    found = json.loads(config.read_bytes()).get("training", {})
    return {key: value for key, value in found.items() if key != "_target_"} == training


def _text(words: str) -> str:
    """Users' words, so that Markdown shows them as they are."""
    return re.sub(r"([\\`*\[\]<>|#&!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(words.split()))
