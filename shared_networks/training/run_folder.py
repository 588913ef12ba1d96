"""A run's own folder: its checkpoint while it lasts, and its weights, facts and curves when it ends."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel
from torch import nn

from shared_networks.errors import InputError
from shared_networks.files import SCRATCH_PREFIX, atomic, file_sha256, write_bytes, write_json, write_text
from shared_networks.inference.weights import read_tensors, save_tensors, save_weights
from shared_networks.inference.weights_paths import MODEL, fold_weights
from shared_networks.recipe import Task

log = logging.getLogger(__name__)

FORMAT = 2  # of checkpoints and of training.json
FACTS = Path("models/training.json")


def facts_of_weights(bundle_root: Path) -> dict[str, Any]:
    """What `training.json` says, if it is whole, and about the bundle's present weights."""
    return _facts_about(bundle_root / MODEL)


def _facts_about(weights: Path) -> dict[str, Any]:
    try:
        facts = json.loads(weights.with_name(FACTS.name).read_bytes())
        return facts if facts["weights_sha256"] == file_sha256(weights) else {}
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def latest_pointer(bundle_root: Path, fold: int | str) -> Path:
    """A file that names the folder of the fold's latest finished run."""
    return bundle_root / "runs" / f"fold_{fold}.latest"


def latest_weights(bundle_root: Path, fold: int) -> Path | None:
    pointer = latest_pointer(bundle_root, fold)
    path = pointer.parent / pointer.read_text(errors="replace") / MODEL.name if pointer.exists() else None
    return path if path and path.exists() else None


class Progress(BaseModel):
    """All that a run remembers beside its tensors. Random state follows from the seed and the step."""

    step: int = 0
    share: float = 0.0  # of the schedule
    seconds: float = 0.0
    extra_seconds: float = 0.0  # granted where start-up alone took most of the budget
    losses: list[tuple[int, float]] = []
    validations: list[tuple[int, float]] = []  # (step, mean Dice)
    validation_seconds: float = 0.0
    validation_cases: int = 0
    best: dict[str, Any] = {}  # the scores of the weights that are kept


class RunFolder:
    """Named by a hash of all that defines the run: the same command finds it again, and no other touches it."""

    def __init__(self, bundle_root: Path, fold: int, key: str) -> None:
        self.bundle_root, self.fold = bundle_root, fold
        self.path = bundle_root / "runs" / f"fold_{fold}-{key[:10]}"
        self.checkpoint, self.weights, self.facts = (self.path / n for n in ("checkpoint.pt", MODEL.name, FACTS.name))

    @property
    def finished(self) -> bool:
        whole = bool(_facts_about(self.weights))
        if self.facts.exists() and not whole:
            log.warning("The weights or the facts in %s are damaged, so this run is trained again.", self.path)
        return whole

    def take_over(self, earlier_key: str) -> None:
        """Carry on with the same run under the name that an earlier format gave it, if there is one."""
        earlier = RunFolder(self.bundle_root, self.fold, earlier_key)
        if earlier.path.exists():
            with earlier.locked():
                pass
            earlier.path.rename(self.path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / "lock", timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another process is working on {self.path}. Wait for it, or stop it.") from None
        with lock:
            for scratch in self.path.glob(f"{SCRATCH_PREFIX}*"):
                shutil.rmtree(scratch)  # what a killed process was writing
            yield

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint.exists():
            return None
        saved = read_tensors(self.checkpoint, "Delete it to start the run again.")
        if saved["format"] > FORMAT:
            raise InputError(f"{self.checkpoint} was saved by a newer leanseg. Upgrade leanseg.")
        return saved

    def write_checkpoint(self, progress: Progress, **states: Any) -> None:
        content = {"format": FORMAT, "progress": progress.model_dump_json(), **states}
        try:
            save_tensors(self.checkpoint, content)
        except OSError as error:
            raise InputError(
                f"{self.checkpoint} cannot be written: {error.strerror}. The checkpoint before it is whole. "
                "Make room, then run the same command to carry on."
            ) from None

    def finish(
        self, network: nn.Module, task: Task, progress: Progress, facts: dict[str, Any], stamp: dict[str, Any]
    ) -> None:
        save_weights(self.weights, network.state_dict(), network, task, fold=self.fold, **stamp)
        _plot_curves(self.path / "curves.png", progress)
        write_json(self.facts, {"format": FORMAT, "weights_sha256": file_sha256(self.weights), **facts})
        self.checkpoint.unlink(missing_ok=True)

    def publish(self, overwrite: bool) -> None:
        """Make the finished weights the bundle's unless it has others, and the fold's unless it was a mere trial."""
        content, model, facts = self.weights.read_bytes(), self.bundle_root / MODEL, _facts_about(self.weights)
        write_text(latest_pointer(self.bundle_root, self.fold), self.path.name)
        if overwrite or 2 * facts["steps"] >= self._steps_of_folds_weights():
            write_bytes(fold_weights(self.bundle_root, self.fold), content)
        else:
            log.warning("An ensemble keeps this fold's much longer run. To give it this one, add --overwrite True.")
        if best := facts["validation"]:
            log.info(
                "Validation Dice is %.2f on %d cases, at step %d.", 100 * best["dice"], best["cases"], best["step"]
            )
        if unlearned := facts.get("unlearned"):
            log.warning(
                "WARNING: these weights NEVER LEARNED %s. Train for longer, and check the labels.", ", ".join(unlearned)
            )
        if model.exists() and not overwrite and model.read_bytes() != content:
            log.warning(
                "%s is kept as it was, and the new weights are %s. To replace it, run the same command with "
                "--overwrite True; nothing is trained again.",
                model,
                self.weights,
            )
            return
        if model.exists() and model.read_bytes() != content:
            write_bytes(self.bundle_root / "runs" / f"replaced-{file_sha256(model)[:10]}.pt", model.read_bytes())
        write_bytes(model, content)
        write_bytes(self.bundle_root / FACTS, self.facts.read_bytes())
        log.info("The weights are in %s, and the curves in %s.", model, self.path / "curves.png")

    def _steps_of_folds_weights(self) -> int:
        held = fold_weights(self.bundle_root, self.fold)
        digest = file_sha256(held) if held.exists() else None
        runs = map(_facts_about, self.path.parent.glob(f"fold_{self.fold}-*/{MODEL.name}"))
        return max((facts["steps"] for facts in runs if facts and facts["weights_sha256"] == digest), default=0)


def _plot_curves(path: Path, progress: Progress) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.4), layout="constrained")
    curves = {"Training loss": progress.losses, "Validation Dice": progress.validations}
    for axes, (title, points) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "")
        axes.set(title=title, xlabel="step", xlim=(0, progress.step * 1.02))
        axes.grid(alpha=0.3)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
