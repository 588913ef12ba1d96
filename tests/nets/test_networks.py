import pytest
import torch
from monai.data import MetaTensor

from shared_networks.errors import InputError
from shared_networks.nets.attention import ProjectedAttention
from shared_networks.nets.voxel_attention import VoxelAttention
from tests.tiny import PATCH, TINY, build, lively
from tools.recipes.networks import NETWORKS

PARAMETERS = {
    "lhunet_synapse": 10_515_005,
    "lhunet_acdc": 5_066_723,
    "lhunet_la": 8_552_697,
    "lhunet_pancreas": 8_552_697,
    "lhunet_brats2018": 10_501_493,
    "unetrpp_synapse": 42_952_850,
    "unetrpp_acdc": 66_796_404,
    "unetrpp_msd_brain": 42_647_604,
    "vfa_synapse": 28_597_454,
    "vfa_acdc": 44_363_088,
    "vfa_msd_brain": 28_621_200,
    "fvfa_synapse": 21_419_390,
    "fvfa_acdc": 39_029_424,
    "fvfa_msd_brain": 21_443_136,
}
WINDOWS = torch.randn(2, 1, *PATCH, generator=torch.Generator().manual_seed(0))
every_kind = pytest.mark.parametrize("kind", TINY)


def count(recipe, **changes):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build(recipe, **changes).parameters())


def test_parameter_counts_are_the_authors():
    assert {name: count(recipe) for name, recipe in NETWORKS.items()} == PARAMETERS


def test_the_papers_shallower_ablation():
    shallower = {"widths": [4, 8, 16, 16, 32], "strides": [[1, 2, 2]] * 3 + [2], "projections": 64, "heads": 4}
    assert count(NETWORKS["lhunet_acdc"], attention="SC", **shallower) == 3_374_617


@pytest.mark.parametrize("sequence", ["SSC", "SSS", "CCC", "SCC", "S", ""])
def test_any_attention_sequence(sequence):
    network = build(TINY["lhunet"], attention=sequence)
    assert sum(isinstance(module, ProjectedAttention) for module in network.modules()) == 2 * sequence.count("S")
    assert network(WINDOWS).shape == (2, 3, *PATCH)


@every_kind
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
def test_torchscript_agrees_at_another_batch_size_without_grid_sample(kind):
    network = lively(TINY[kind])
    for compiled in (torch.jit.script(network), torch.jit.trace(network, WINDOWS[:1], check_trace=False)):
        torch.testing.assert_close(compiled(WINDOWS), network(WINDOWS))
        assert "grid_sampler" not in str(compiled.inlined_graph)


@every_kind
def test_layout_metadata_and_batch_mates_change_nothing(kind):
    network = lively(TINY[kind])
    expected = network(WINDOWS)
    torch.testing.assert_close(network.classifier(network.features(WINDOWS[1:])), expected[1:])
    logits = network.to(memory_format=torch.channels_last_3d)(MetaTensor(WINDOWS))
    assert isinstance(logits, MetaTensor)
    torch.testing.assert_close(logits.as_tensor(), expected)


@every_kind
def test_every_parameter_learns_under_autocast(kind, poisoned_heap):
    network = lively(TINY[kind]).train()
    with torch.autocast("cpu", torch.bfloat16):
        heads = [network(WINDOWS)] if kind == "lhunet" else network.all_heads(WINDOWS)
    sum(head.float().square().mean() for head in heads).backward()
    assert [name for name, p in network.named_parameters() if not 0 < p.grad.abs().max() < 1e3] == []


def test_deep_supervision_heads():
    network = lively(TINY["fvfa"], patch_size=(4, 8, 24))
    heads = network.all_heads(x := torch.randn(1, 1, 4, 8, 24))
    assert [head.shape[2:] for head in heads] == [(4, 8, 24), (4, 4, 12), (2, 2, 6)]
    torch.testing.assert_close(heads[0], network(x))


@pytest.mark.parametrize("scrambled", [False, True])
def test_only_the_aligned_layout_answers_the_voxel_that_asked(scrambled):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 24, 8)
    other = q.clone()
    other[0, 5] *= -1
    projected = ProjectedAttention(2, torch.nn.Linear(24, 4), None, scrambled)
    for attention in (projected, VoxelAttention(8, 2, [2, 3, 4], scrambled, 0)):
        changed = (attention(q, k, v) != attention(other, k, v))[0].any(1).nonzero().flatten().tolist()
        assert (changed == [5]) != scrambled


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("lhunet", {"patch_size": (8, 20, 16)}, r"multiple of \[4, 8, 8\]"),
        ("lhunet", {"attention": "SX"}, "each S or C"),
        ("lhunet", {"strides": [2, 2]}, "needs a stride"),
        ("lhunet", {"heads": 3}, "3 heads cannot share"),
        ("lhunet", {"heads": [2, 2, 2]}, "list of 2"),
        ("lhunet", {"up_kernels": 2}, "must be odd"),
        ("lhunet", {"in_plane_levels": 2}, "from 0 to 1"),
        ("lhunet", {"lka_form": "other"}, "'paper', 'squared'"),
        ("vfa", {"patch_size": (8, 24)}, "list of 3"),
        ("vfa", {"patch_size": (6, 24, 16)}, r"multiple of \[4, 8, 8\]"),
        ("vfa", {"widths": [8, 16]}, "at least three"),
        ("vfa", {"attention": "swin"}, "'epa', 'vfa', 'fvfa'"),
    ],
)
def test_bad_arguments(kind, changes, message):
    with pytest.raises(InputError, match=message):
        build(TINY[kind], **changes)


@every_kind
def test_a_window_with_its_axes_swapped_is_refused(kind):
    with pytest.raises(InputError, match="sliding window"):
        build(TINY[kind])(WINDOWS.transpose(3, 4))
