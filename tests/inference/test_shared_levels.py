"""Running LHU-Net's fine levels once, against the same computation written without tiles or streams."""

import itertools
import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from monai.inferers import sliding_window_inference

from shared_networks import Segmenter, StreamingInferer
from shared_networks.bundling.locate import SHIPPED
from shared_networks.inference.predicting import plan, shared
from shared_networks.inference.predicting.streams import Stream
from shared_networks.nets import stages
from shared_networks.nets.hybrid import HybridBlock
from shared_networks.nets.stages import shareable_levels
from tests.commands import tiny_recipe, voxels, with_weights
from tests.folders import save
from tests.tiny import TINY, lively
from tools.recipes.shipped import RECIPES

PATCH = (8, 32, 32)
WIDE = {"patch_size": PATCH, "widths": [2, 4, 4, 4, 8], "strides": [[1, 2, 2], 2, 2, 2], "attention": "C"}
PAPERS = WIDE | {"attention": "SC", "up_kernels": [7, 5, 5, 5], "out_kernel": 5}  # a hybrid block is among the shared
SLICED = WIDE | {"strides": [[1, 2, 2]] * 3 + [2], "in_plane_levels": 3}  # its tiles have no halo along z
TASK = tiny_recipe().task


@pytest.fixture(autouse=True)
def three_levels_however_small(monkeypatch):
    monkeypatch.setattr(stages, "FEWEST_VOXELS", 1)
    monkeypatch.setattr(plan, "LEAST_WORK", 0)
    monkeypatch.setattr(shared, "_RESTING_FROM", 50_000)
    with torch.no_grad():
        yield


def blended(x, block, side, overlap):
    """Evenly spread windows, weighted by a Gaussian."""
    starts = [
        np.linspace(0, size - n, int(np.ceil((size - n) / max(1, n * (1 - overlap)))) + 1).round().astype(int)
        for size, n in zip(x.shape[2:], side, strict=True)
    ]
    offsets = np.meshgrid(*((np.arange(n) - (n - 1) / 2) / n for n in side), indexing="ij")
    weight = torch.from_numpy(np.exp(-32 * sum(offset**2 for offset in offsets))).float()
    sums, weights = torch.zeros_like(x), torch.zeros_like(x)
    for corner in itertools.product(*starts):
        box = (..., *(slice(first, first + n) for first, n in zip(corner, side, strict=True)))
        sums[box] += weight * block(x[box])
        weights[box] += weight
    return sums / weights


def untiled(network, image):
    levels = shared.levels_to_share(network)
    sides = [np.array(network.patch_size) // np.prod([[1] * 3, *network.strides[:n]], 0) for n in range(levels + 1)]

    def deep(x, level=levels):
        x = network.encoder[level - 1][2:](x)
        if level == len(network.encoder):
            return x
        return network.decoder[-1 - level](deep(network.encoder[level][:2](x), level + 1), x)

    skips = [network.stem(image)]
    for level in network.encoder[:levels]:
        skips.append(level[:2](skips[-1]))
    x = blended(skips.pop(), deep, sides[levels], 0.5)
    for level in reversed(range(levels)):
        decoder = network.decoder[-1 - level]
        x = decoder.join(decoder.up(x), skips.pop())
        if isinstance(decoder.hybrid, HybridBlock):
            x = blended(x, decoder.hybrid, sides[level], 0.25)
    return network.classifier(network.out(x, network.image_skip(image)))


def scores(network, image, engine="plain", **options):
    return StreamingInferer(TASK, network.patch_size, engine=engine, precision="fp32", **options)(image, network)


def assert_same(found, expected):
    """At every voxel, so that a seam cannot hide in a mean."""
    assert found.shape == expected.shape and (found - expected).abs().max() < 1e-4 * expected.std()


@pytest.mark.parametrize(
    ("changes", "shape", "engine"),
    [
        (WIDE, (40, 48, 40), "plain"),
        (SLICED, (20, 48, 40), "plain"),
        (WIDE, (8, 104, 56), "torch"),
        (WIDE | {"widths": [4, 4, 4, 4, 8], "in_channels": 1}, (12, 56, 96), "plain"),  # logits, not features
        (PAPERS, (8, 72, 96), "openvino"),
        (PAPERS, (44, 40, 64), "plain"),
    ],
)
def test_tiles_leave_no_seam(changes, shape, engine):
    network, image = lively(TINY["lhunet"], **changes), torch.randn(1, 1, *shape)
    assert_same(scores(network, image, engine), untiled(network, image))


def test_the_stages_of_one_window_are_the_network(monkeypatch):
    monkeypatch.setattr(plan, "_LEAST_OVERLAP", 0)
    monkeypatch.setattr(plan, "FEWEST_WINDOWS", 0)
    network, image = lively(TINY["lhunet"], **PAPERS), torch.randn(1, 1, *PATCH)
    expected = network(image)
    monkeypatch.setattr(type(network), "features", None)
    assert_same(scores(network, image), expected)


def test_a_volume_is_padded_to_the_strides():
    network, image = lively(TINY["lhunet"], **WIDE), torch.randn(1, 1, 13, 67, 50)
    expected = untiled(network, F.pad(image, (3, 3, 3, 2, 2, 1)))
    assert_same(scores(network, image), expected[..., 2:-1, 3:-2, 3:-3])


def test_flips_and_members_are_averaged():
    members, image = [lively(TINY["lhunet"], seed, **WIDE) for seed in (0, 1)], torch.randn(1, 1, 8, 77, 48)
    ensemble = torch.nn.ModuleList(members)
    ensemble.patch_size = PATCH
    padded = F.pad(image, (0, 0, 2, 1))
    passes = [untiled(net, padded.flip(flip)).flip(flip) for net in members for flip in ([], [3], [4], [3, 4])]
    assert_same(scores(ensemble, image, mirror=True, mirror_axes=[1, 2]), sum(passes)[..., 2:-1, :] / 8)


@pytest.mark.parametrize(
    ("shape", "options"),
    [((8, 64, 64), {"whole_windows": True}), ((8, 64, 64), {"skip_air": False}), ((8, 32, 48), {})],
    ids=["asked for", "a released evaluate.json", "about one window"],
)
def test_whole_windows(shape, options):
    network, image = lively(TINY["lhunet"], **WIDE), torch.randn(1, 1, *shape)
    offsets = np.meshgrid(*((np.arange(n) - (n - 1) / 2) / n for n in PATCH), indexing="ij")
    weight = torch.from_numpy(np.exp(-32 * sum(offset**2 for offset in offsets))).float()[None, None]
    expected = sliding_window_inference(image, PATCH, 1, network, 0.5, roi_weight_map=weight)
    assert_same(scores(network, image, **options), expected)


def test_by_default_a_large_volume_shares_and_a_small_one_does_not(monkeypatch):
    monkeypatch.undo()
    network = lively(TINY["lhunet"], **WIDE)
    whole = mock.Mock(wraps=network.features)
    monkeypatch.setattr(type(network), "features", whole)
    scores(network, torch.randn(1, 1, 8, 192, 208))
    assert not whole.called
    scores(network, torch.randn(1, 1, 8, 64, 64))
    assert whole.call_count == 9


def test_only_papers_evaluate_in_whole_windows():
    for name, whole in (("lhunet_synapse", True), ("lhunet_hippocampus", False)):
        evaluate, inference = (
            json.loads((SHIPPED / name / f"configs/{file}.json").read_text()) for file in ("evaluate", "inference")
        )
        assert evaluate["whole_windows"] is whole and inference["whole_windows"] is False


def test_only_the_body_is_computed_and_air_is_background(tmp_path):
    shape = TINY["lhunet"].but(arguments=TINY["lhunet"].arguments | WIDE, patch_size=PATCH)
    network, recipe = lively(shape), tiny_recipe(network=shape)
    network.classifier.bias[0] = -100  # so that only what was skipped is background
    task = recipe.task.but(modality="CT", intensity={"rule": "fixed", "mean": 0, "deviation": 100})
    ct = np.random.default_rng(1).integers(-1000, -990, (150, 140, 8)).astype(np.int16)
    ct[30:86, 50:122] = np.random.default_rng(0).integers(-200, 200, (56, 72, 8))
    segmenter = Segmenter(with_weights(recipe.but(task=task), tmp_path / "b", network), engine="plain")
    mask, box = segmenter(save(tmp_path / "ct.nii.gz", ct)).mask.copy(), np.s_[26:90, 46:126]
    classes = untiled(network, torch.from_numpy(ct[box].T / 100).float()[None, None])[0].argmax(0).numpy().T
    assert (mask[box] == np.array(task.label_values)[classes]).mean() > 0.9999
    mask[box] = 0
    assert not mask.any()


@pytest.mark.parametrize(("moved", "windows"), [(0, 25 + 4), (12, 25 + 4 + 25), (50, 25 + 4 + 25)])
def test_a_cine_is_searched_once_unless_a_frame_moves_away(moved, windows, tmp_path):
    shape = TINY["lhunet"].but(arguments=TINY["lhunet"].arguments | WIDE, patch_size=PATCH)
    network, recipe = shape.build().eval(), tiny_recipe(network=shape)
    for layer in (network.image_skip, network.out, network.classifier):  # to mark what is bright, by the shortcuts
        for name, weight in layer.named_parameters():
            weight.fill_("shortcut" in name and name.endswith("weight"))
    network.out.res.shortcut[0].weight[:, :2] = 0
    network.classifier.weight[1], network.classifier.bias[0] = 1, 8
    cine = np.random.default_rng(0).integers(100, 110, (96, 96, 8, 4)).astype(np.int16)
    for frame, first in enumerate((20, 20, 20 + moved, 20)):
        cine[first : first + 10, 40:50, :, frame] = 900
    segmenter = Segmenter(with_weights(recipe, tmp_path / "b", network), engine="plain")
    (outcome,) = segmenter.segment(save(tmp_path / "cine.nii.gz", np.moveaxis(cine, 3, 0)), tmp_path / "out")
    np.testing.assert_array_equal(voxels(tmp_path / "out/cine_seg.nii.gz") > 0, cine > 500)
    assert outcome.windows_run == windows


def test_a_long_volume_is_never_held_whole(monkeypatch):
    read, held = Stream.read, []

    def counted(self, corner, out):
        read(self, corner, out)
        held.append(sum(slab.shape[2] for _, slab in self._held))

    monkeypatch.setattr(Stream, "read", counted)
    scores(lively(TINY["lhunet"], **WIDE), torch.randn(1, 1, 8, 600, 48))
    assert 0 < max(held) < 150


def test_the_depth_follows_the_network(monkeypatch):
    monkeypatch.undo()
    with torch.device("meta"):
        depths = [
            shared.levels_to_share(RECIPES[f"lhunet_{name}"].network.build()) for name in ("synapse", "hippocampus")
        ]
    assert depths == [3, 2]
    assert shareable_levels(lively(TINY["unetrpp"])) == 0
    assert shareable_levels(lively(TINY["lhunet"], attention="SSC")) == 0  # attention at full resolution
