"""Seeded intervals and paired tests, in which the patient is the independent unit."""

from collections.abc import Sequence

import numpy as np
from scipy import special

RESAMPLES = 2000
SIGN_FLIPS = 2**14
LEVEL = 0.95


def by_patient(values: np.ndarray, patients: Sequence[str]) -> np.ndarray:
    """(cases, columns) summed to (patients, columns)."""
    names, index = np.unique(patients, return_inverse=True)
    sums = np.zeros((len(names), values.shape[1]))
    np.add.at(sums, index, values)
    return sums


def ratio(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """NaN where nothing was counted."""
    return np.divide(totals, counts, out=np.full(np.shape(totals), np.nan), where=counts > 0)


def known_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the last axis without its NaNs, or NaN."""
    return ratio(np.nansum(values, axis=-1), np.isfinite(values).sum(axis=-1))


def resampled_means(totals: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """(patients, columns) to (RESAMPLES, columns): each column's mean in each bootstrap draw of the patients."""
    n = len(totals)
    draws = np.random.default_rng(0).multinomial(n, np.full(n, 1 / n), RESAMPLES).astype(float)
    return ratio(draws @ totals, draws @ counts)


def interval(resampled: np.ndarray, patients: int) -> tuple[float, float] | None:
    """The expanded percentile interval: a plain percentile interval is too narrow for a few dozen patients or fewer."""
    if patients < 2:
        return None
    tail = special.ndtr(-np.sqrt(patients / (patients - 1)) * special.stdtrit(patients - 1, (1 + LEVEL) / 2))
    low, high = np.quantile(resampled[np.isfinite(resampled)], (tail, 1 - tail))
    return float(low), float(high)


def sign_flip_p(differences: np.ndarray) -> float:
    """Two-sided p that paired differences, one a patient, are as likely to be negative as positive.

    Exact for up to 14 patients whose difference is not zero.
    """
    differences = differences[differences != 0]
    if 2 ** len(differences) <= SIGN_FLIPS:
        flips = (np.arange(2 ** len(differences))[:, None] >> np.arange(len(differences))) & 1
    else:
        flips = np.random.default_rng(0).integers(2, size=(SIGN_FLIPS, len(differences)), dtype=np.int8)
        flips[0] = 0  # the observed signs count as a draw, so p is never 0
    sums = np.einsum("fp,p->f", 1 - 2 * flips, differences)
    return float(np.mean(np.abs(sums) >= abs(differences.sum()) * (1 - 1e-9)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct for having made several tests."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1)).clip(max=1)
    return corrected[np.argsort(order)].tolist()
