"""The trainer of every bundle. It joins the config's parts, fits the run to its budget, and resumes exactly."""

import itertools
import logging
import math
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from monai.data import Dataset
from monai.engines import SupervisedTrainer
from monai.handlers import CheckpointLoader, EarlyStopHandler, LrScheduleHandler, ValidationHandler
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shared_networks.engines.cuda.health import is_full
from shared_networks.engines.identity import weights_hash
from shared_networks.engines.processes import gathered, own_device, process_group, rank, world_size
from shared_networks.errors import InputError
from shared_networks.files import file_sha256, text_key
from shared_networks.hosts import label_is_training
from shared_networks.inference.handlers import attach_handlers
from shared_networks.inference.weights_paths import weights_file
from shared_networks.inference.windows import Windows
from shared_networks.recipe import Size, Split, Task, Training
from shared_networks.running_config import RunningConfig
from shared_networks.threads import THREADS, ahead
from shared_networks.training.data.augment import augment
from shared_networks.training.data.draws import Augmentation, Draws
from shared_networks.training.data.labelled import case_of, keys_of
from shared_networks.training.data.sampling import Crops, Sampler
from shared_networks.training.display import ProgressDisplay, deferred_interrupt
from shared_networks.training.loss import DiceCrossEntropy
from shared_networks.training.migrations import format_1_key, migrated_checkpoint, remove_format_1_cache
from shared_networks.training.optimisers import WarmUpDecay, make_optimizer
from shared_networks.training.record import facts_of_run, replaced_parts, stamp_of_run
from shared_networks.training.run_folder import Progress, RunFolder
from shared_networks.training.schedule import DEFAULT_MINUTES, Budget, Clock, Timetable
from shared_networks.training.start import INITIAL, cases_seen_by, load_initial_weights, prime_classifier
from shared_networks.training.step import Learner
from shared_networks.training.validation import Validator
from shared_networks.values import checked

log = logging.getLogger(__name__)

_RECIPES = object()  # for a part that is not given, since null turns a part off
_STEPS_A_POINT = 10  # on the loss curve. A GPU is only waited for at these.
# These change no result, or are in the run's key by what they come to: the budget, the first weights, the cases.
_NOT_IN_KEY = ["minutes", "steps", "epochs", "initial_weights", "checkpoint_seconds", "finalize"]
_NOT_IN_KEY += ["train#trainer#distributed", "train#dataset#data", "validate#dataset#data"]


class Trainer(SupervisedTrainer):
    """The run lasts `minutes`, or else `steps`, or else `max_epochs`, or the recipe's epochs, or the default time.

    A part that is not given is the recipe's. `lr_scheduler` moves on at each step, unless a `LrScheduleHandler` is
    among the handlers, which then has the rate to itself. `card` is a handler that hears of the run's end.
    """

    def __init__(
        self,
        device: torch.device | str,
        bundle_root: Path | str,
        network: nn.Module,
        dataset: Dataset,
        validator: Validator,
        task: Task,
        training: Training,
        split: Split,
        patch_size: Sequence[int],
        loss_function: Any = None,
        optimizer: torch.optim.Optimizer | None = None,
        lr_scheduler: Any = _RECIPES,
        random_transforms: Any = _RECIPES,
        inferer: Any = None,
        train_handlers: Sequence | None = None,
        card: Any = None,
        max_epochs: int | None = None,
        minutes: float | None = None,
        steps: int | None = None,
        checkpoint_seconds: float = 30,
        fold: int = 0,
        seed: int = 0,
        initial_weights: Path | str | None = None,
        overwrite: bool = False,
        distributed: bool = False,
        problems: Sequence[str] = (),
    ) -> None:
        self.clock, self.config = Clock(), RunningConfig()
        self.config.refuse_unread_keys()
        if world_size() > 1 and not distributed:
            raise InputError("Under torchrun, add configs/multi_gpu_train.json after train.json in --config_file.")
        if not isinstance(validator, Validator):
            raise InputError("validate#evaluator must stay a shared_networks.Validator. Replace its parts instead.")
        if minutes is not None and steps is not None:
            raise InputError("Give either --minutes or --steps, not both.")
        self.epoch_steps = training.steps_per_epoch or max(1, len(dataset) // training.batch_size)
        by_epochs = minutes is None and steps is None
        self.epochs = (checked("epochs", max_epochs, int | None) or training.epochs) if by_epochs else None
        if by_epochs:
            minutes, steps = (None, self.epochs * self.epoch_steps) if self.epochs else (DEFAULT_MINUTES, None)
        self.budget = Budget().but(minutes=minutes, steps=steps, checkpoint_seconds=checkpoint_seconds)
        loss = DiceCrossEntropy(training.loss) if loss_function is None else loss_function
        optimizer = optimizer or make_optimizer(network, training.optimiser)
        super().__init__(own_device(device), 1, [], network, optimizer, loss, inferer=inferer, decollate=False)
        self.bundle_root, self.validator, self.problems = Path(bundle_root), validator, problems
        self.task, self.training, self.split = task, training, split
        self.patch_size = checked("patch_size", patch_size, Size)
        random_transforms = (
            [Augmentation(training.augmentation)] if random_transforms is _RECIPES else random_transforms
        )
        self.draws = Draws(dataset, random_transforms, task, self.patch_size)
        self.fold, self.seed = fold, checked("seed", seed, int) % 2**32
        self.overwrite = checked("overwrite", overwrite, bool) or label_is_training()  # which serves only model.pt
        planned = self.bundle_root / INITIAL
        self.initial_weights = Path(initial_weights) if initial_weights else planned if planned.exists() else None
        self.handlers = list(train_handlers or ())
        self._take_schedulers(lr_scheduler)
        self.add_event_handler(Events.COMPLETED, self._finish)  # first, so that handlers see the finished weights
        attach_handlers(self, [*self.handlers, *filter(None, [card])])
        self.add_event_handler(Events.STARTED, self._begin)  # after the handlers, one of which may load weights
        self.add_event_handler(Events.ITERATION_COMPLETED, self._after_step)
        self.add_event_handler(Events.GET_BATCH_STARTED, self._between_steps)  # once every handler has had its turn

    def _take_schedulers(self, own: Any) -> None:
        handled = [handler.lr_scheduler for handler in self._handlers(LrScheduleHandler)]
        if own is _RECIPES or isinstance(own, WarmUpDecay):  # which serves whatever optimizer the trainer has
            own = WarmUpDecay(self.optimizer, getattr(own, "settings", self.training.optimiser))
        self.lr_scheduler = None if any(own is each or isinstance(own, WarmUpDecay) for each in handled) else own
        self.schedulers = [*filter(None, [self.lr_scheduler]), *handled]
        if any(getattr(each, "optimizer", self.optimizer) is not self.optimizer for each in self.schedulers):
            raise InputError("lr_scheduler has another optimizer than the trainer. Give both the same @optimizer.")
        if any(isinstance(each, WarmUpDecay) for each in handled):
            raise InputError("The recipe's schedule needs no LrScheduleHandler. Remove it, or set lr_scheduler too.")

    def _handlers(self, kind: type) -> list[Any]:
        return [handler for handler in (*self.handlers, *self.validator.handlers) if isinstance(handler, kind)]

    def run(self) -> None:  # type: ignore[override]
        if not (self.bundle_root / "configs").is_dir():
            raise InputError(f"{self.bundle_root.absolute()} is not a bundle. Name its folder with --bundle_root.")
        if not len(self.draws):
            raise InputError(
                "\n  ".join(["No case is left to train on, beside those held out. Add more.", *self.problems])
            )
        remove_format_1_cache(self.bundle_root)
        if self.training.prime_classifier:
            prime_classifier(self.network)
        if self.initial_weights:
            load_initial_weights(self.network, self.task, self.initial_weights)
        for handler in self._handlers(EarlyStopHandler):
            if handler._handler is None:
                handler.set_trainer(self)
        self.state.epoch_length = self.epoch_steps
        self.state.max_epochs = math.ceil(self.budget.steps / self.epoch_steps) if self.budget.steps else 2**31
        with process_group(self.state.device), ExitStack() as self._stack, closing(self._batches()) as batches:
            try:
                Engine.run(self, batches)
            except RuntimeError as error:
                if not is_full(error):
                    raise
                raise InputError(
                    f"{self.state.device} has too little free memory for a batch of {self.training.batch_size}. Lower "
                    "training#batch_size, plan a smaller network with `leanseg new --hardware cpu`, or add "
                    "--device cpu."
                ) from None

    def _begin(self) -> None:
        if self.problems:
            self.draws.prepare(self.validator.dataset.data, self.problems)  # which lists them with all the others
        loaded = [Path(handler.load_path) for handler in self._handlers(CheckpointLoader)]
        self.starting_weights = [*filter(None, [self.initial_weights]), *loaded]
        self._find_run()
        self.seen_before = [key for path in self.starting_weights for key in cases_seen_by(path)]
        if seen := sum(key in self.seen_before for key in self.image_keys["validation"]):
            log.warning("The initial weights trained on %d validation cases, which flatters their Dice.", seen)
        self._has_work = not gathered(self.folder.finished)[0]
        if self._has_work:
            self._get_ready()
        else:
            log.info("This run has already finished. For another, change --minutes, --fold or --seed.")
            self.terminate()

    def _find_run(self) -> None:
        items = {"train": self.draws.dataset.data, "validation": self.validator.dataset.data}
        cases = {role: [case_of(item, self.task) for item in own] for role, own in items.items()}
        keys = {role: list(ahead(keys_of, own, THREADS)) for role, own in cases.items()}
        self.image_keys = {role: [image for image, _ in own] for role, own in keys.items()}
        start, recipe = (weights_hash(self.network), repr(self.network), self.seed), (self.task, self.training)
        # Fresh weights are not in the key: a config may leave them unseeded, and its run must still be found again.
        given = [file_sha256(weights_file(p)) for p in self.starting_weights]
        key = text_key(self.config.key(without=_NOT_IN_KEY), recipe, given, start[1:], keys, str(self.budget))
        self.folder = RunFolder(self.bundle_root, self.fold, gathered(key)[0])
        if rank() == 0:
            as_generated = not replaced_parts(self) and len(self.draws.steps) == 2 and self.draws.is_cached
            if as_generated and not self.folder.path.exists() and any(self.bundle_root.glob("runs/fold_*-*")):
                earlier = format_1_key(self.task, self.training, start, cases["train"], str(self.budget))
                self.folder.take_over(earlier)
            self._stack.enter_context(self.folder.locked())

    def _get_ready(self) -> None:
        device, draws = self.state.device, self.draws
        draws.prepare(self.validator.dataset.data)
        parts = (self.loss_function, self.optimizer, self.inferer, draws.class_count, draws.partly_labelled)
        self.learner = Learner(self.network, self.training, device, *parts)
        self.progress, self._best = Progress(), None
        if saved := gathered(self.folder.read_checkpoint() if rank() == 0 else None)[0]:
            saved = migrated_checkpoint(saved)
            self.learner.load_state_dict(saved["learner"])
            for part, state in zip(self._parts_with_state(), saved["parts"], strict=False):
                part.load_state_dict(state)
            self.progress, self._best = Progress.model_validate_json(saved["progress"]), saved["best"]
            self.clock.add(self.progress.seconds)
        log.info(
            "%s for %s on %s in %s: %d cases train and %d validate.",
            f"Carrying on from step {self.progress.step} of a run" if saved else "Training",
            self.budget,
            device,
            self.learner.precision,
            len(draws.dataset),
            len(self.validator.dataset),
        )
        self.display = self._stack.enter_context(closing(ProgressDisplay(self.folder.path))) if rank() == 0 else None
        self._interrupted = self._stack.enter_context(deferred_interrupt())
        self._losses: list[Tensor] = []
        self._checkpoint_is_due = self._must_stop = False
        validation = (len(self.validator.dataset), self._steps_a_validation_case())
        self.timetable = Timetable(self.budget, self.clock, self.progress, self.epoch_steps, *validation)
        self.state.iteration, self.state.epoch = self.progress.step, self.progress.step // self.epoch_steps
        for event, hook in ((Events.STARTED, self._before_validation), (Events.COMPLETED, self._after_validation)):
            self._stack.enter_context(self.validator.add_event_handler(event, hook))

    def _parts_with_state(self) -> list[Any]:
        parts = [*self.schedulers, *(handler._handler for handler in self._handlers(EarlyStopHandler))]
        return [part for part in parts if hasattr(part, "state_dict")]

    def _patch(self) -> Size:
        return self.training.patch_at(self.progress.share, self.patch_size)

    def _batches(self) -> Generator[Crops, None, None]:
        on_gpu = self.state.device.type == "cuda"
        depth = 4 if on_gpu and not self.draws.has_own_chance else 1
        while True:
            self.learner.use_patch(patch := self._patch())
            sampler = Sampler(self.draws, self.task, self.training, patch, self.seed, rank(), pin=on_gpu)
            with closing(ahead(sampler, itertools.count(self.progress.step), depth)) as batches:
                while self._patch() == patch:
                    yield next(batches)

    def _iteration(self, engine: Any, crops: Crops) -> Any:  # type: ignore[override]
        progress, device, scheduler = self.progress, self.state.device, self.lr_scheduler
        seed = int(np.random.SeedSequence([self.seed, rank(), progress.step]).generate_state(1)[0])
        (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(seed)
        classes = self.draws.class_count + self.draws.partly_labelled
        images, labels = self.draws.transformed(*augment(crops, self.draws.augmentation, classes, device), seed)
        if isinstance(scheduler, WarmUpDecay):
            epochs = self.budget.steps / self.epoch_steps if self.budget.steps else self.training.epochs or 1000
            scheduler.set_rate(progress.share, epochs)
        self._rate = float(self.optimizer.param_groups[0]["lr"])
        self._losses.append(loss := self.learner.step(images, labels, progress.step))
        if scheduler and not isinstance(scheduler, WarmUpDecay | ReduceLROnPlateau):
            scheduler.step()
        progress.step += 1
        return [{"loss": loss}]  # a list, as MONAI's handlers expect

    def _after_step(self) -> None:
        progress = self.progress
        at_point = progress.step % _STEPS_A_POINT == 0
        loss = self._checked_loss() if at_point or self.state.device.type == "cpu" else None
        decisions = gathered((self.timetable.after_step(), self._interrupted.is_set()))
        due, stop = decisions[0][0], any(asked for _, asked in decisions)  # clocks differ between ranks, so one decides
        progress.share, progress.validation_cases, done = due.share, due.validation_cases, due.share >= 1
        self._checkpoint_is_due, self._must_stop = due.checkpoint or stop, stop
        if due.validation or due.checkpoint or stop:
            loss = self._checked_loss()
        if at_point or done:
            progress.losses.append((progress.step, self._checked_loss()))
            self._losses = []
            if self.display:
                self.display.log(progress.step, loss=progress.losses[-1][1], learning_rate=self._rate)
        # On early patches, part of the network is untrained.
        if due.validation and self._patch() == self.patch_size and not self._handlers(ValidationHandler):
            self._validate()
        if self.display and loss is not None:
            self.display.show(progress, loss, due.seconds_left)
        if done:
            self.state.max_epochs = self.state.epoch
            self.terminate_epoch()

    def _between_steps(self) -> None:
        if self._checkpoint_is_due:
            self.progress.seconds = self.clock()
            if rank() == 0:
                parts = [part.state_dict() for part in self._parts_with_state()]
                self.folder.write_checkpoint(
                    self.progress, learner=self.learner.state_dict(), parts=parts, best=self._best
                )
        if self._must_stop:
            log.warning("Stopped after step %d. Run the same command to carry on.", self.progress.step)
            raise SystemExit(130)
        self.timetable.start_step()

    def _checked_loss(self) -> float:
        """The mean since the last point of the curve."""
        loss = float(torch.stack(self._losses).mean())
        if not math.isfinite(loss):
            raise InputError(
                f"The loss or its gradient became {loss} by step {self.progress.step}. The cases hold only finite "
                f"values, so the network diverged at a learning rate of {self._rate:.2g}. Nothing was saved from this "
                "step. Lower training#optimiser#learning_rate, or set training#mixed_precision to False."
            )
        return loss

    def _steps_a_validation_case(self) -> float:
        """A guess: a window takes half as long as a training patch."""
        shapes = [self.draws.volumes(place, [0])[0].classes.shape for place in range(min(len(self.draws), 8))]
        windows = np.mean([len(Windows(shape, self.patch_size, 0.5).corners) for shape in shapes])
        return float(0.5 * windows / self.training.batch_size / world_size())

    def _validate(self) -> None:
        if self.progress.validation_cases:
            self.validator.run(self.state.epoch, self.progress.validation_cases)

    def _before_validation(self) -> None:
        """Whoever starts a validation, it sees the averaged weights, and counts."""
        self._validation_began = self.clock()
        self.learner.agree_on_statistics()
        self.learner.swap_in_average()

    def _after_validation(self) -> None:
        progress, validator, best = self.progress, self.validator, self.progress.best
        self.state.metrics = dict(validator.state.metrics)
        scores: dict[str, Any] = {
            name: float(value) for name, value in self.state.metrics.items() if np.ndim(value) == 0
        }
        scores |= {"dice": validator.dice.mean, "dice_by_structure": validator.dice.by_structure}
        scores |= {"cases": validator.case_count, "step": progress.step}
        progress.validation_seconds = self.clock() - self._validation_began
        progress.validation_cases = validator.case_count
        progress.validations.append((progress.step, scores["dice"]))
        if self.display:
            self.display.log(progress.step, validation_dice=scores["dice"])
        keep, key = self.training.keep, validator.state.key_metric_name
        if keep == "last" or not best:
            better = True
        else:
            better = (
                scores["loss"] <= best["loss"]
                if keep == "lowest_loss"
                else not validator.metric_cmp_fn(best[key], scores[key])
            )
        if better:
            progress.best = scores
            self._best = {name: tensor.to("cpu", copy=True) for name, tensor in self.network.state_dict().items()}
        self.learner.swap_in_average()
        if isinstance(self.lr_scheduler, ReduceLROnPlateau):
            self.lr_scheduler.step(scores[key] if self.lr_scheduler.mode == "max" else 1 - scores[key])

    def _finish(self) -> None:
        if self._has_work:
            progress = self.progress
            if not progress.validations or progress.validations[-1][0] != progress.step:  # as after an early stop
                self._validate()
            if not progress.validations and len(self.validator.dataset):
                log.warning("This run is too short to validate even one case. Score it with evaluate.json.")
            if self._best:
                self.network.load_state_dict(self._best)
            else:
                self.learner.agree_on_statistics()
                self.learner.swap_in_average()
            if self.display:  # which is rank 0's
                self.display.bar.close()
                self.folder.finish(self.network, self.task, progress, facts_of_run(self), stamp_of_run(self))
        if rank() == 0:
            self.folder.publish(self.overwrite)
