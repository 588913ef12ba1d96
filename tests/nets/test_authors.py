import collections
import pathlib

import numpy as np
import pytest
import torch

from shared_networks.errors import InputError
from shared_networks.nets.authors import read_authors_checkpoint
from shared_networks.nets.checkpoint import read_checkpoint
from tests.standins import RECORDS, error_against_record, write_standin
from tests.tiny import TINY, build
from tools.recipes.networks import NETWORKS


@pytest.mark.parametrize("name", RECORDS)
def test_the_authors_outputs_are_reproduced(shared, tmp_path, name):
    network, path = build(NETWORKS[name]), write_standin(shared, name, tmp_path / "download")
    network.load_state_dict(read_authors_checkpoint(path, network))
    path.unlink()
    assert error_against_record(shared, name, network) < 1e-4


@pytest.fixture(scope="module")
def acdc(shared, tmp_path_factory):
    return write_standin(shared, "lhunet_acdc", tmp_path_factory.mktemp("authors") / "acdc.model")


@pytest.mark.parametrize(
    ("name", "message"),
    [("lhunet_la", r"init.0.weight has shape \(4, 1, 1, 1, 1\)"), ("fvfa_synapse", "no place for its init.0.weight")],
)
def test_another_networks_file_is_refused_with_the_first_mismatch(acdc, name, message):
    with torch.device("meta"):
        network = build(NETWORKS[name])
    with pytest.raises(InputError, match=message):
        read_authors_checkpoint(acdc, network)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("hyb_encoder.vits.0.0.attn.F.weight", torch.neg, "tied"),
        ("init.1.weight", lambda tensor: tensor * torch.nan, "not finite"),
        ("init.1.weight", None, "nothing for stem.1.weight"),
    ],
)
def test_faulty_weights_are_refused(acdc, tmp_path, key, change, message):
    state = read_checkpoint(acdc)["state_dict"]
    tensor = state.pop(f"module.{key}")
    torch.save({"state_dict": state | ({f"module.{key}": change(tensor)} if change else {})}, tmp_path / "faulty")
    with pytest.raises(InputError, match=message):
        read_authors_checkpoint(tmp_path / "faulty", build(NETWORKS["lhunet_acdc"]))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_run_and_objects_are_tolerated(tmp_path, zipped):
    class Touch:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    others = [Touch(), np.arange(3), {1, 2}, collections.defaultdict(list, a=[1]), collections.deque([1]), torch.int8]
    weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3).T)
    torch.save({"others": others, "weight": weight}, tmp_path / "file", _use_new_zipfile_serialization=zipped)
    assert torch.equal(read_checkpoint(tmp_path / "file")["weight"], weight)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_files_that_are_not_checkpoints(tmp_path):
    (tmp_path / "page").write_text("<html>Quota exceeded</html>")
    torch.save([1, 2], tmp_path / "list")
    (tmp_path / "cut").write_bytes((tmp_path / "list").read_bytes()[:200])
    torch.jit.script(torch.nn.Linear(1, 1)).save(tmp_path / "script")
    problems = {"page": "cannot be read", "cut": "cannot be read", "list": "no weights", "script": "TorchScript"}
    for name, message in (problems | {"absent": "not a file"}).items():
        with pytest.raises(InputError, match=message):
            read_authors_checkpoint(tmp_path / name, build(TINY["lhunet"]))
