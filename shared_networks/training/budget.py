"""How long a run lasts, how far along it is, and the learning rate there."""

import math
import time

import psutil
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from shared_networks.recipe import Facts, Optimiser

DEFAULT_MINUTES = 30.0
_LONGEST_START_UP = 20  # seconds: an older process was doing something else


class Budget(Facts):
    """Minutes on the clock, or else a number of steps."""

    minutes: PositiveFloat | None = None
    steps: PositiveInt | None = None
    checkpoint_seconds: NonNegativeFloat = 30

    def __str__(self) -> str:
        return f"{self.minutes:g} minutes" if self.minutes else f"{self.steps:,} steps"


class Clock:
    """Seconds that a run has used, over all the commands that worked on it, their start-up included."""

    def __init__(self) -> None:
        self._zero = time.monotonic() - min(time.time() - psutil.Process().create_time(), _LONGEST_START_UP)

    def add(self, seconds: float) -> None:
        self._zero -= seconds

    def __call__(self) -> float:
        return time.monotonic() - self._zero


def learning_rate(settings: Optimiser, progress: float, epochs: float) -> float:
    """`progress` is the share of the run that lies behind the step."""
    if settings.rate_set_at != "step":
        progress = (
            math.floor(progress * epochs + 1e-9) + (settings.rate_set_at == "epoch_end" and epochs > 1)
        ) / epochs
    rise = min(1.0, 0.02 + progress / settings.warm_up) if settings.warm_up else 1.0
    return settings.learning_rate * rise * max(0.0, 1 - progress) ** 0.9
