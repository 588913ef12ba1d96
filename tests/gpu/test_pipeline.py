"""Training and segmenting on a GPU, through the commands."""

import json

import pytest
import torch

from shared_networks import Segmenter
from shared_networks.bundling.write import write_bundle
from tests.commands import leanseg, tiny_recipe
from tests.folders import write_decathlon
from tests.tiny import TINY

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("kind", TINY)
def test_a_network_learns_on_the_gpu_and_gives_the_cpus_masks(kind, tmp_path):
    data, bundle = write_decathlon(tmp_path / "data", spacing=(1.3, 0.8, 1.1)), tmp_path / "b"
    write_bundle(tiny_recipe(kind), bundle)
    leanseg("train", bundle, data, "--steps", 200, "--device", "cuda")
    assert json.loads((bundle / "models/training.json").read_text())["validation"]["dice"] > 0.8
    scan = min(data.glob("imagesTr/*"))
    on_gpu, on_cpu = Segmenter(bundle, device="cuda")(scan), Segmenter(bundle, device="cpu", engine="plain")(scan)
    assert (on_gpu.mask == on_cpu.mask).mean() >= 0.999
