import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.data import MetaTensor

from shared_networks.engines import plane_gradients
from shared_networks.engines.training import speed_up_training
from tests.tiny import PATCH, TINY, lively


def step(network, x):
    torch.manual_seed(1)
    logits = network(x)
    logits.sin().sum().backward()
    return logits


@pytest.mark.parametrize(("kind", "changes"), [("lhunet", {}), ("unetrpp", {"attention_dropout": 0})])
def test_outputs_gradients_and_statistics_stay(kind, changes, monkeypatch):
    monkeypatch.setattr(plane_gradients, "_FEWEST_VALUES", 0)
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


@pytest.mark.parametrize("seed", range(12))
def test_weight_gradients_by_planes_equal_pytorchs(seed, monkeypatch):
    monkeypatch.setattr(plane_gradients, "_FEWEST_VALUES", 0)
    rng = np.random.default_rng(seed)
    kernel, stride = rng.choice([3, 5, 7], 3).tolist(), rng.integers(1, 3, 3).tolist()
    padding, extra = [side // 2 for side in kernel], [step - 1 for step in stride] if seed % 2 else None
    torch.manual_seed(seed)
    x = torch.randn(2, 3, *rng.integers(1, 9, 3), dtype=torch.float64, requires_grad=True)
    weight = torch.randn(*((3, 4) if extra else (4, 3)), *kernel, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(4, dtype=torch.float64, requires_grad=True)
    arguments = (x, weight, bias, stride, padding)
    ours = plane_gradients.convolve(*arguments, extra)
    theirs = F.conv_transpose3d(*arguments, extra) if extra else F.conv3d(*arguments)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), (x, weight, bias)) for y in (ours, theirs)))
