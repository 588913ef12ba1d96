"""The model card. Its section on weights quotes `models/training.json`, and is rewritten when the weights change."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

from shared_networks.bundling.workflow import read_config, search_of
from shared_networks.files import write_text
from shared_networks.inference.weights_paths import MODEL
from shared_networks.recipe import Fold, Network, Recipe, Search, Task
from shared_networks.training.run_folder import facts_of_weights

CARD = Path("docs/README.md")
OVERLAY = Path("docs/overlay.png")
_DIRECTIONS = {"R": "right", "L": "left", "A": "front", "P": "back", "S": "head", "I": "feet"}
_TABLE = re.compile(r"(?m)^\| \| \|\n(?:\|.*\n)+")
_WEIGHTS = re.compile(r"(?ms)^## Weights\n.*?(?=^## )")


def card_of(recipe: Recipe, bundle_root: Path) -> str:
    task, credits, paper = recipe.task, recipe.credits, recipe.paper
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
        _table(task, recipe.network, recipe.search),
        _weights_section(bundle_root, recipe.weights_from),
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


def refresh_card(bundle_root: Path, trained: tuple[Task, Network] | None = None) -> None:
    if (card := bundle_root / CARD).exists():
        text = _WEIGHTS.sub(lambda _: _weights_section(bundle_root) + "\n", card.read_text(encoding="utf-8"))
        write_text(card, _TABLE.sub(lambda _: _table(*trained, search_of(bundle_root)), text, 1) if trained else text)


def _table(task: Task, network: Network, search: Search | None) -> str:
    labels = (search.task_of(task) if search else task).label_names
    spacing = "×".join(f"{mm:g}" for mm in task.spacing_mm)
    way = [_DIRECTIONS[letter] for letter in task.axes]
    name = network.target if network.target.startswith("scripts.") else network.target.rpartition(".")[2]
    return (
        "| | |\n|---|---|\n"
        f"| Input | {task.modality}: {_text(', '.join(task.channels))} |\n"
        f"| Labels | {_text(', '.join(f'{value} {label}' for value, label in labels.items()))} |\n"
        f"{_finding(search) if search else ''}"
        f"| Network | {_text(name)}, on patches of {'×'.join(map(str, network.patch_size))} voxels of {spacing} mm, "
        f"whose axes run to the {way[0]}, the {way[1]} and the {way[2]} |\n"
    )


def _finding(search: Search) -> str:
    return (
        f"| Finding | `{search.template}` is fitted to the {_text(search.subject)}, and the network runs on crops of "
        f"{'×'.join(map(str, search.crop_size))} voxels. Training, `evaluate.json` and exports take such crops |\n"
    )


def _weights_section(root: Path, weights_from: str = "") -> str:
    facts = facts_of_weights(root)
    if weights_from and not (root / MODEL).exists():
        body = (
            f"It runs the weights of `{weights_from}`, whose card says how they were trained. `leanseg pack` puts "
            "them in the archive. Training this bundle gives it weights of its own."
        )
    elif not (root / MODEL).exists():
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
    runs = [facts]
    while "training" in runs[0].get("earlier", {}):  # imported weights have no run
        runs.insert(0, runs[0]["earlier"])
    lines = [
        " ".join([*map(_summary, runs), "`models/training.json` has the whole recipe.\n"]),
        "```sh",
        *(_command(run, root, len(runs) > 1) for run in runs),
        "```",
    ]
    if unlearned := facts.get("unlearned"):
        lines.append(f"\n**These weights never learned {_text(', '.join(unlearned))}. Do not rely on those labels.**")
    scored = next((run for run in reversed(runs) if run["validation"]), facts)
    if (scores := scored["validation"]) and scored is not facts:
        lines.append(
            "\nThe last run held no case out, so these weights have no score of their own. The table is for their "
            f"earlier state, after run {runs.index(scored) + 1}."
        )
    if scores and scored.get("validation_flatters", scored["training"]["keep"] != "last"):
        lines.append(
            "\nThe validation cases had a part in making these weights, so their Dice would flatter, and is not given. "
            "Score other cases with `evaluate.json` or `leanseg score`."
        )
    elif scores:
        rows = [f"| {_text(name)} | {100 * dice:.1f} |" for name, dice in scores["dice_by_structure"].items()]
        lines += [
            f"\nDice on {scores['cases']} validation cases, without mirroring or clean-up:\n",
            "| Structure | Dice |\n|---|--:|",
            *rows,
            f"| **Mean** | **{100 * scores['dice']:.1f}** |",
        ]
    return "\n".join(lines)


def _summary(run: dict[str, Any]) -> str:
    training, each = run["training"], f", in each of {run['processes']} processes" * (run["processes"] > 1)
    optimiser = run.get("replaced_parts", {}).get("optimizer") or training["optimiser"]["kind"]
    return (
        f"{'Fine-tuned' if run['fine_tuned'] else 'Trained'} on {run['cases']['train']} cases for {run['steps']:,} "
        f"steps of batch {training['batch_size']}, with {_text(optimiser)} in {run['precision']}. That "
        f"took {run['minutes']:.1f} minutes on {run['hardware']}{each}."
    )


def _command(run: dict[str, Any], root: Path, is_one_of_several: bool) -> str:
    options = run["budget"] | {name: run[name] for name in ("fold", "seed") if run[name]}
    configs = [path.name for path in sorted(root.glob("configs/*.json")) if _sets_recipe(path, run["training"])]
    words = [f"torchrun --nproc_per_node {run['processes']} --no-python"] * (run["processes"] > 1)
    words += ["leanseg train BUNDLE DATA"]
    words += [f"--overlay {configs[0]}"] if configs and "train.json" not in configs else []
    words += [f"--{name} {value}".removesuffix(".0") for name, value in options.items()]
    words += _split_options(run, root)
    words += ["--initial_weights BUNDLE"] * bool(run.get("earlier"))
    words += ["--overwrite True"] * (is_one_of_several or bool(run.get("earlier")))  # the next starts from this one
    words += ["# with further options that changed the recipe"] * (not configs or not _has_parts(root, run))
    return " ".join(words)


def _split_options(run: dict[str, Any], root: Path) -> list[str]:
    """For a run that listed its own folds, in a bundle that shuffles."""
    used, train = run.get("split", {}), root / "configs/train.json"
    if not (used.get("folds") and train.exists() and read_config(train).get("split", {}).get("by") == "shuffle"):
        return []
    folds = [Fold(**fold).model_dump(exclude_defaults=True) for fold in used["folds"]]
    return list(map(shlex.quote, ["--split#by", used["by"], "--split#folds", json.dumps(folds)]))


def _has_parts(root: Path, run: dict[str, Any]) -> bool:
    """Whether train.json itself names each part that replaced one of the recipe's."""
    text = (root / "configs/train.json").read_text(encoding="utf-8") if run.get("replaced_parts") else ""
    return all(f'{name}"' in text for names in run.get("replaced_parts", {}).values() for name in names.split(", "))


def _sets_recipe(config: Path, training: dict[str, Any]) -> bool:
    found = read_config(config).get("training", {})
    used = {"early_patches", *training} - {"epochs"}  # a budget on the command line overrides those
    return all(found.get(key) == training.get(key) for key in used)


def _text(words: str) -> str:
    """Users' words, so that Markdown shows them as they are."""
    return re.sub(r"([\\`*\[\]<>|#&!]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(words.split()))
