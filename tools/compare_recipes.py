"""Compare variants of the planned recipe, each with the steps that this CPU makes in the same time.

python -m tools.compare_recipes plan DATA FOLDER --minutes 5    # on the CPU, with nothing else running
python -m tools.compare_recipes run DATA FOLDER --parallel 12   # anywhere; a GPU is quicker
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fire

from shared_networks.recipe import Augment, Recipe


def variants(base: Recipe) -> dict[str, Recipe]:
    training, network = base.training, base.network

    def trained(**changes: Any) -> Recipe:
        return base.but(training=training.but(**changes))

    def optimised(**changes: Any) -> Recipe:
        return trained(optimiser=training.optimiser.but(**changes))

    def built(**changes: Any) -> Recipe:
        patch = changes.get("patch_size", network.patch_size)
        return base.but(network=network.but(arguments=network.arguments | changes, patch_size=patch))

    turned = [
        step.but(range=(-180, 180), axes=(0,)) if step.kind == "rotate" else step for step in training.augmentation
    ]
    thick = base.task.slices_first
    return {
        "planned": base,
        "AdamW 0.005": optimised(kind="adamw", learning_rate=0.005),
        "SGD 0.01": optimised(kind="sgd", learning_rate=0.01, momentum=0.99, weight_decay=3e-5, clip_norm=12),
        "Muon 0.004": optimised(learning_rate=0.004),
        "Muon 0.025": optimised(learning_rate=0.025),
        "no averaging": trained(average_share=0),
        "only mirroring": trained(augmentation=[step for step in training.augmentation if step.kind == "mirror"]),
        "any turn and flip": trained(augmentation=[*turned, Augment(kind="mirror", probability=0.5)]),
        "authors' head layout": built(head_layout="authors"),
        "one hybrid level": built(attention="C"),
        "narrow": built(widths=[4, 8, 32, 48, 64], attention="C"),
        "wide": built(widths=[16, 24, 48, 64, 64], attention="C"),
        "small patch": built(patch_size=[6, 96, 96] if thick else [32, 32, 32], attention="C"),
        "small patch, narrow": built(
            patch_size=[6, 96, 96] if thick else [32, 32, 32], widths=[4, 8, 32, 48, 64], attention="C"
        ),
    }


def plan(data: str, folder: str, minutes: float, networks: Sequence[str] = ()) -> None:
    """Write a bundle for each variant, and for each of the other `networks`, with the steps that it is allowed."""
    from shared_networks.bundling.new import plan_for
    from shared_networks.bundling.write import write_bundle

    recipes = variants(plan_for(Path(data), "trial", "lhunet", "", "cpu")[0])
    recipes |= {kind: plan_for(Path(data), "trial", kind, "", "cpu")[0] for kind in networks}
    timed: dict[str, float] = {}
    trials = []
    for index, (name, recipe) in enumerate(recipes.items()):
        size = json.dumps([recipe.network.arguments | {"head_layout": ""}, recipe.training.batch_size])
        timed[size] = timed.get(size) or _step_seconds(recipe)
        scored = recipe.but(split=recipe.split.but(count=5), training=recipe.training.but(keep="last"))
        write_bundle(scored, Path(folder, str(index)))
        trials.append(
            {"name": name, "steps": round(0.88 * 60 * minutes / timed[size])}
        )  # the rest starts and validates
    Path(folder, "trials.json").write_text(json.dumps(trials))


def run(data: str, folder: str, parallel: int = 1) -> None:
    trials = json.loads(Path(folder, "trials.json").read_text())

    def train(index: int) -> None:
        bundle, trial = Path(folder, str(index)), trials[index]
        command = [sys.executable, "-m", "shared_networks.cli", "train", str(bundle), data, f"--steps={trial['steps']}"]
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // parallel))}
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | threads)
        if done.returncode:
            result = f"failed: {done.stderr[-1500:]}"
        else:
            facts = json.loads((bundle / "models/training.json").read_text())
            result = f"{100 * facts['validation']['dice']:.2f} | {facts['minutes']} min"
        print(f"| {trial['name']} | {trial['steps']} | {result} |", flush=True)

    with ThreadPoolExecutor(parallel) as pool:
        list(pool.map(train, [index for index, trial in enumerate(trials) if trial["steps"]]))


def _step_seconds(recipe: Recipe) -> float:
    import torch

    from shared_networks.training.step import Learner

    learner = Learner(recipe.network.build(), recipe.training, torch.device("cpu"))
    size = recipe.training.batch_size
    images = torch.randn(size, len(recipe.task.channels), *recipe.network.patch_size)
    classes = torch.randint(len(recipe.task.label_values), (size, *recipe.network.patch_size))
    times = []
    for step in range(3):
        start = time.perf_counter()
        learner.step(images, classes, 1e-3, step)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    fire.Fire({"plan": plan, "run": run})
