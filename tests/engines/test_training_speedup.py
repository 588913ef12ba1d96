import copy

import pytest
import torch
from monai.data import MetaTensor

from shared_networks.engines.training import speed_up_training
from tests.tiny import PATCH, TINY, lively


def step(network, x):
    torch.manual_seed(1)
    logits = network(x)
    logits.sin().sum().backward()
    return logits


@pytest.mark.parametrize(("kind", "changes"), [("lhunet", {}), ("unetrpp", {"attention_dropout": 0})])
def test_outputs_gradients_and_statistics_stay(kind, changes):
    plain = lively(TINY[kind], **changes).double().train()
    quick = copy.deepcopy(plain)
    speed_up_training(quick)
    assert {type(module) for module in quick.modules()} != {type(module) for module in plain.modules()}
    x = torch.randn(2, 1, *PATCH, dtype=torch.float64) + 1
    torch.testing.assert_close(step(quick, x), step(plain, x))
    torch.testing.assert_close(quick.state_dict(), plain.state_dict())
    torch.testing.assert_close(*({name: p.grad for name, p in net.named_parameters()} for net in (quick, plain)))


def test_runs_under_autocast_on_meta_tensors():
    network = lively(TINY["lhunet"]).train()
    x = torch.randn(2, 1, *PATCH)
    expected = step(copy.deepcopy(network), x)
    speed_up_training(network)
    with torch.autocast("cpu", torch.bfloat16):
        logits = step(network, MetaTensor(x))
    assert (logits - expected).norm() < 0.1 * expected.norm()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
