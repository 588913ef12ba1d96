import pytest
import torch

from shared_networks.engines.agreement import check_agreement, seeded_windows
from shared_networks.engines.identity import weights_hash
from tests.tiny import TINY, lively

WINDOWS = seeded_windows((3, 8, 8, 8), 2)


def same(x):
    return x


def test_the_limit_depends_on_the_precision():
    verdict = check_agreement(lambda x: x * 1.01, same, WINDOWS, "fp32")
    assert verdict.error == pytest.approx(0.01, rel=1e-3) and not verdict.passed and "disagrees" in str(verdict)
    assert check_agreement(lambda x: x * 1.01, same, WINDOWS, "half").passed


def test_near_ties_may_change_labels():
    tied = 1 + 1e-6 * WINDOWS
    assert check_agreement(lambda x: x.flip(1), same, tied, "fp32").passed


@pytest.mark.parametrize(
    "candidate",
    [lambda x: x * torch.nan, lambda x: x[:, :2], lambda x: x[:1].expand_as(x)],
    ids=["nan", "shape", "second window"],
)
def test_faults_fail(candidate):
    assert not check_agreement(candidate, same, WINDOWS, "half").passed


def test_the_hash_follows_values_and_not_layout():
    network = lively(TINY["lhunet"])
    before = weights_hash(network)
    assert weights_hash(network.to(memory_format=torch.channels_last_3d)) == before
    network.stem[2].running_mean[0] += 1e-3
    assert weights_hash(network) != before
