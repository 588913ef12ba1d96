import numpy as np
import pytest
from scipy import stats

from shared_networks.evaluation.uncertainty import holm, interval, resampled_means, sign_flip_p


@pytest.mark.parametrize("count", [3, 9, 14, 17])
def test_sign_flips_match_scipy(count):
    differences = np.random.default_rng(count).normal(0.4, 1, count)
    exact = stats.permutation_test((differences,), np.mean, permutation_type="samples", n_resamples=np.inf).pvalue
    assert sign_flip_p(differences) == pytest.approx(exact, abs=1e-9 if count <= 14 else 0.01)


def test_no_difference_and_a_clean_sweep():
    assert sign_flip_p(np.zeros(30)) == 1
    assert sign_flip_p(np.ones(6)) == 1 / 32
    assert 0 < sign_flip_p(np.ones(60)) < 1e-3


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_intervals_cover_the_true_mean_with_few_patients():
    samples = np.random.default_rng(1).normal(size=(8, 1000))
    ends = np.array([interval(column, 8) for column in resampled_means(samples, np.ones_like(samples)).T])
    assert 0.925 < np.mean((ends[:, 0] < 0) & (ends[:, 1] > 0)) < 0.97  # a plain percentile interval covers 0.89
