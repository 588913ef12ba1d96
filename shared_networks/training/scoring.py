"""What `evaluate.json` runs: segment a fold's held-out cases, and score them as `leanseg score` does."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from shared_networks.datasets.checks import read_reference
from shared_networks.engines.processes import rank
from shared_networks.errors import InputError
from shared_networks.evaluation.pair_scores import Pair
from shared_networks.evaluation.score import score_pairs
from shared_networks.inference.folder.evaluator import FolderEvaluator
from shared_networks.inference.steps import Item
from shared_networks.inference.weights import load_weights, read_weights, stamp_of
from shared_networks.inference.weights_paths import MODEL, fold_weights, weights_home
from shared_networks.recipe import Task
from shared_networks.scans.geometry.placement import assumed_spacing
from shared_networks.training.data.labelled import case_of, image_key
from shared_networks.training.run_folder import latest_weights

log = logging.getLogger(__name__)


def load_fold_weights(
    network: nn.Module,
    task: Task,
    bundle_root: Path | str,
    fold: int,
    held_out: Sequence[Item],
    weights: Path | str | None = None,
) -> nn.Module:
    """The weights of the fold's latest run, or else the bundle's. Weights that trained on a case do not score it."""
    root = Path(bundle_root)
    path = Path(weights) if weights else latest_weights(root, fold) or weights_home(root) / MODEL
    if not weights and read_weights(path)[1].get("fold", fold) != fold and fold_weights(root, fold).exists():
        path = fold_weights(root, fold)
    stamp, cases = read_weights(path)[1], [case_of(item, task) for item in held_out]
    if seen := [case.name for case in cases if image_key(case) in stamp.get("trained_on", ())]:
        raise InputError(
            f"{path} was trained, as fold {stamp['fold']}, on {len(seen)} of the cases that fold {fold} holds out "
            f"here, such as {seen[0]}. Evaluate with the fold and the dataset that it was trained with, or train again."
        )
    log.info("Scoring %s", path)
    return load_weights(network, task, root, path)


class Scorer:
    def __init__(
        self,
        evaluator: FolderEvaluator,
        protocol: str = "leanseg",
        scored_values: Sequence[int] = (),
        problems: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        self.evaluator, self.task = evaluator, evaluator.task
        self.options: dict[str, Any] = {"protocol": protocol, "scored_values": scored_values}
        self.problems, self.notes = list(problems), list(notes)

    def run(self) -> None:
        self.score(*self.segment(), self.evaluator.outputs.output_dir.parent)

    def segment(self) -> tuple[list[Pair], list[str]]:
        """The pairs to score, and the problems."""
        items, masks = self.evaluator.dataset.data, self.evaluator.outputs
        if not (cases := [case_of(item, self.task) for item in items]):
            raise InputError("This fold holds out no case of the dataset, so there is nothing to score.")
        errors = {outcome.name: outcome.error for outcome in self.evaluator.segment(items, masks) if outcome.error}
        chose = set(stamp_of(self.evaluator.network).get("chosen_on", ()))
        if chose and any(image_key(case) in chose for case in cases):
            self.notes.append(
                "These cases also chose the checkpoint, so the scores flatter. Set training#keep to last."
            )
        pairs = [
            Pair(
                c.name,
                None if c.name in errors else masks.mask_path(c.name),
                partial(read_reference, c, assumed_spacing(self.task)),
                c.images,
                c.patient,
            )
            for c in cases
        ]
        return pairs, [*self.problems, *errors.values()]

    def score(self, pairs: Sequence[Pair], problems: Sequence[str], out: Path) -> None:
        if rank() > 0:
            return
        summary = score_pairs(
            pairs,
            out,
            names=self.task.label_names,
            regions=self.task.regions,
            title=f"Scores of {self.evaluator.bundle_name}",
            problems=problems,
            notes=self.notes,
            overwrite=self.evaluator.outputs.overwrite,
            **self.options,
        )
        print(summary)
        if summary.problems:
            raise SystemExit(1)
