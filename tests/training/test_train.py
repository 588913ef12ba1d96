"""`leanseg new`, `leanseg train` and evaluate.json, on generated datasets."""

import errno
import json
import os
import random
import shlex
import signal
import subprocess
import time
from unittest import mock

import numpy as np
import pytest
import torch

from shared_networks import InputError, Segmenter
from shared_networks.bundling.workflow import Configs
from shared_networks.bundling.write import write_bundle
from shared_networks.training import run_folder, step
from tests import folders
from tests.commands import LEANSEG, TORCHRUN, leanseg, monai_run, refusal, rows, shell, tiny_recipe, voxels
from tests.tiny import PATCH, TINY

SMALL = (16, 24, 12)


@pytest.fixture
def data(tmp_path):
    return folders.write_decathlon(tmp_path / "data", shape=SMALL)


def bundle_at(folder, **changes):
    recipe = tiny_recipe(**changes)
    write_bundle(recipe.but(network=recipe.network.but(arguments=recipe.network.arguments | {"dropout": 0.1})), folder)
    return folder


def facts(bundle):
    return json.loads((bundle / "models/training.json").read_text())


def assert_same_weights(*paths):
    one, other = (torch.load(path) for path in paths)
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_from_labelled_scans_to_masks_with_the_users_values(tmp_path, capsys):
    data, bundle = folders.write_plain(tmp_path / "2024_01 #é", shape=SMALL, values=(3, 255)), tmp_path / "@mine"
    label = min(data.glob("labels/*"))
    folders.save(label, voxels(label).astype(np.float32))
    leanseg("new", data, bundle)
    assert "Spacing 1×1×1 mm" in capsys.readouterr().out and "no weights" in (bundle / "docs/README.md").read_text()
    leanseg("train", bundle, data, "--steps", 90)
    assert facts(bundle)["validation"]["dice"] > 0.8 and "--steps 90" in (bundle / "docs/README.md").read_text()
    assert list(bundle.glob("runs/*/curves.png")) and list(bundle.glob("runs/*/events.out.tfevents*"))
    leanseg("segment", bundle, data / "images", tmp_path / "out")
    leanseg("score", tmp_path / "out", data / "labels", tmp_path / "scores")
    table = rows(tmp_path / "scores/metrics.csv")
    assert {row["label"] for row in table} == {"3", "255"} and np.mean([float(row["dice"]) for row in table]) > 0.8

    other = folders.write_plain(tmp_path / "other", shape=SMALL, values=(1, 2, 3))
    leanseg("new", other, tmp_path / "tuned", "--start_from", bundle)
    leanseg("train", tmp_path / "tuned", other, "--steps", 1)
    before, after = (torch.load(folder / "models/model.pt") for folder in (bundle, tmp_path / "tuned"))
    assert len(after["classifier.bias"]) == 4
    torch.testing.assert_close(after["stem.0.weight"], before["stem.0.weight"], atol=0.01, rtol=0)


@pytest.mark.parametrize("network", ["unetrpp", "vfa", "fvfa"])
def test_new_plans_each_network_for_thick_slices_and_several_channels(network, tmp_path):
    data = folders.write_nnunet(tmp_path / "data", range(1, 4), shape=(24, 20, 5), spacing=(1, 1, 5))
    leanseg("new", data, tmp_path / "b", "--network", network)
    leanseg("train", tmp_path / "b", data, "--steps", 1)
    task = Segmenter(tmp_path / "b").task
    assert task.slices_first and task.spacing_mm == (5, 1, 1) and task.channels == ("T1", "T2")


def test_names_stay_text_and_sides_are_not_mirrored(data, tmp_path):
    names = {"0": "background", "1": "$__import__('sys').exit(9) left #1", "2": "%@right <b>&amp;"}
    described = json.loads((data / "dataset.json").read_text()) | {"labels": names, "name": "@x"}
    (data / "dataset.json").write_text(json.dumps(described))
    leanseg("new", data, tmp_path / "b")
    configs = Configs(tmp_path / "b", ["train.json"], {})
    assert configs["task"].label_names == {1: names["1"], 2: names["2"]} and configs["training"].mirror_axes == ()
    assert "<b>" not in (tmp_path / "b/docs/README.md").read_text()


def test_new_cleans_up_only_where_every_label_is_in_one_piece(tmp_path):
    labels = np.zeros((12, 12, 8), np.uint8)
    labels[1:5, 1:5, 1:5] = 1
    for number in range(20):
        folders.save(tmp_path / f"data/images/{number}.nii.gz", folders.blobs(str(number), labels.shape)[0])
        folders.save(tmp_path / f"data/labels/{number}.nii.gz", labels)
    leanseg("new", tmp_path / "data", tmp_path / "whole")
    labels[7:10, 7:10, 1:4] = 1
    folders.save(tmp_path / "data/labels/7.nii.gz", labels)
    leanseg("new", tmp_path / "data", tmp_path / "split")
    chosen = [Configs(tmp_path / name, ["inference.json"], {})["largest_component"] for name in ("whole", "split")]
    assert chosen == [True, False]


def test_early_patches_grow_to_the_whole_one_and_resume(data, tmp_path):
    early = (8, 8, 16)
    training = tiny_recipe().training.but(early_patches=[{"size": early, "until": 0.5}])
    whole, broken = (bundle_at(tmp_path / name, training=training) for name in ("whole", "broken"))
    options, real, seen = (data, "--steps", 8), step.Learner.step, []

    def watched(self, images, *arguments):
        seen.append(tuple(images.shape[2:]))
        if len(seen) in (3, 6):
            signal.raise_signal(signal.SIGINT)
        return real(self, images, *arguments)

    with mock.patch.object(step.Learner, "step", watched):
        assert [refusal("train", broken, *options) for _ in range(2)] == ["130", "130"]
        leanseg("train", broken, *options)
    assert seen == [early] * 4 + [PATCH] * 4
    leanseg("train", whole, *options)
    assert_same_weights(whole / "models/model.pt", broken / "models/model.pt")
    assert all(tensor.std() > 0 for name, tensor in torch.load(whole / "models/model.pt").items() if "position" in name)


def test_every_problem_is_listed_before_planning_or_training(data, tmp_path):
    first, second, third, *_ = sorted(data.glob("labelsTr/*"))
    folders.save(first, voxels(first), folders.affine_of((2, 1, 1)))
    folders.save(second, voxels(second) * 7)
    third.unlink()
    for message in refusal("new", data, tmp_path / "new"), refusal("train", bundle_at(tmp_path / "b"), data):
        assert all(path.name.partition(".")[0] in message for path in (first, second, third))
    assert not (tmp_path / "new").exists()


def test_the_cache_follows_the_files_and_a_case_may_be_all_background(data, tmp_path):
    bundle = bundle_at(tmp_path / "b")

    def labelled():
        dataset = Configs(bundle, ["train.json"], {"dataset_dir": data})["train#dataset"]
        assert dataset.fill(range(len(dataset))) == []
        return [bool(dataset[index].classes.any()) for index in range(len(dataset))]

    assert all(labelled())
    for label in data.glob("labelsTr/*"):
        folders.save(label, voxels(label) * 0)
    assert not any(labelled())
    leanseg("train", bundle, data, "--steps", 2)


def test_weights_are_replaced_only_on_request_and_folds_do_not_leak(data, tmp_path):
    bundle, model = bundle_at(tmp_path / "b"), tmp_path / "b/models/model.pt"
    leanseg("train", bundle, data, "--steps", 2)
    first = model.read_bytes()
    with pytest.raises(InputError, match="cases that fold 1 holds out"):
        Configs(bundle, ["train.json", "evaluate.json"], {"dataset_dir": data, "fold": 1}).run()
    leanseg("train", bundle, data, "--steps", 2, "--fold", 1, "--overwrite", "false")
    assert model.read_bytes() == first and len(Segmenter(bundle, ensemble=True).network) == 2
    monai_run(bundle, "train.json", "evaluate.json", dataset_dir=data, fold=1)
    assert len(rows(bundle / "eval/fold_1/metrics.csv")) == 4
    with mock.patch.object(step.Learner, "step", side_effect=AssertionError):
        leanseg("train", bundle, data, "--steps", 2, "--fold", 1, "--overwrite", "True")
    assert facts(bundle)["fold"] == 1 and first in [path.read_bytes() for path in bundle.glob("runs/*.pt")]


def test_the_cards_commands_give_weights_that_took_several_runs(data, tmp_path):
    bundle, again = bundle_at(tmp_path / "b"), bundle_at(tmp_path / "again")
    leanseg("train", bundle, data, "--steps", 2)
    leanseg("train", bundle, data, "--steps", 3, "--seed", 1234567, "--initial_weights", bundle, "--overwrite", True)
    everyone = ("--split#by", "number", "--split#folds", "[{}]")
    leanseg("train", bundle, data, "--steps", 2, *everyone, "--initial_weights", bundle, "--overwrite", True)
    assert facts(bundle)["cases"] == {"train": 6, "validation": 0}
    lines = (bundle / "docs/README.md").read_text(encoding="utf-8").splitlines()
    for command in (shlex.split(line)[1:] for line in lines if line.startswith("leanseg train")):
        leanseg(*({"BUNDLE": again, "DATA": data}.get(word, word) for word in command))
    assert_same_weights(bundle / "models/model.pt", again / "models/model.pt")


def test_the_best_validation_is_kept(data, tmp_path):
    bundle = bundle_at(tmp_path / "b", training=tiny_recipe().training.but(keep="best_dice"))
    dice = iter([0.5] * 4 + [0.9] * 4 + [0.7] * 4)
    with mock.patch("shared_networks.training.validation.dice", lambda *_: next(dice)):
        leanseg("train", bundle, data, "--steps", 24)
    assert (facts(bundle)["validation"]["step"], facts(bundle)["steps"]) == (16, 24)
    assert "would flatter" in (card := (bundle / "docs/README.md").read_text(encoding="utf-8")) and "90.0" not in card
    monai_run(bundle, "train.json", "evaluate.json", dataset_dir=data)
    assert "also chose the checkpoint" in (bundle / "eval/fold_0/summary.json").read_text()


def test_minutes_fit_the_whole_schedule_to_the_clock(data, tmp_path):
    rates, real = [], step.Learner.step

    def one_second(self, *arguments):
        rates.append(self.optimizer.param_groups[0]["lr"])
        return real(self, *arguments)

    with (
        mock.patch.object(step.Learner, "step", one_second),
        mock.patch("shared_networks.training.schedule.Clock.__call__", lambda _: 10.0 + len(rates)),
    ):
        leanseg("train", bundle_at(tmp_path / "b"), data, "--minutes", 1)
    assert 44 <= len(rates) <= 50 and rates[-1] < 0.1 * max(rates) and facts(tmp_path / "b")["minutes"] <= 1


def test_a_diverging_run_stops_with_its_cause(data, tmp_path):
    message = refusal(
        "train", bundle_at(tmp_path / "b"), data, "--steps", 20, "--training#optimiser#learning_rate", "1e30"
    )
    assert "learning rate" in message and not (tmp_path / "b/models").exists()


def test_a_full_disk_and_ctrl_c_lose_nothing(data, tmp_path):
    whole, broken = (bundle_at(tmp_path / name) for name in ("whole", "broken"))
    options = (data, "--steps", 12, "--checkpoint_seconds", 0)
    leanseg("train", whole, *options)
    save, real = run_folder.save_tensors, step.Learner.step

    def until_full(path, content):
        if json.loads(content["progress"])["step"] == 4:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(path, content)

    def until_ctrl_c(self, *arguments):
        if arguments[-1] == 8:
            signal.raise_signal(signal.SIGINT)
        return real(self, *arguments)

    with mock.patch.object(run_folder, "save_tensors", until_full):
        assert "No space left" in refusal("train", broken, *options)
    with mock.patch.object(step.Learner, "step", until_ctrl_c):
        assert refusal("train", broken, *options) == "130"
    with mock.patch.object(step.Learner, "step", side_effect=real, autospec=True) as counted:
        leanseg("train", broken, *options)
    assert counted.call_count == 3
    assert_same_weights(whole / "models/model.pt", broken / "models/model.pt")


def kill_soon_after_a_checkpoint(command, bundle, delay):
    import psutil

    def stamp():
        return [path.stat().st_mtime_ns for path in bundle.glob("runs/*/checkpoint.pt")]

    before = stamp()
    process = subprocess.Popen(list(map(str, command)), env=os.environ | {"OMP_NUM_THREADS": "1"})
    while stamp() == before and process.poll() is None:
        time.sleep(0.01)
    time.sleep(delay)
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        member.kill()
    assert process.wait() == -signal.SIGKILL and not (bundle / "models").exists()


def test_a_run_killed_at_random_moments_ends_with_the_same_weights(data, tmp_path):
    whole, killed = (bundle_at(tmp_path / name) for name in ("whole", "killed"))
    options, rng = (data, "--steps", 24, "--checkpoint_seconds", 0), random.Random(0)
    shell(*LEANSEG, "train", whole, *options)
    for _ in range(2):
        kill_soon_after_a_checkpoint([*LEANSEG, "train", killed, *options], killed, rng.uniform(0, 0.2))
    assert "Carrying on" in shell(*LEANSEG, "train", killed, *options).stderr
    assert_same_weights(whole / "models/model.pt", killed / "models/model.pt")


def test_two_ranks_end_with_equal_weights_count_each_case_once_and_resume(tmp_path):
    data, bundle = folders.write_decathlon(tmp_path / "data", range(1, 10), SMALL), bundle_at(tmp_path / "b")
    keep = f"$torch.save(@network.state_dict(), '{tmp_path}/rank' + os.environ['RANK'])"
    (tmp_path / "keep.json").write_text(json.dumps({"+imports": ["$import os"], "finalize": [keep]}))
    files = [
        str(bundle / "configs/train.json"),
        str(bundle / "configs/multi_gpu_train.json"),
        str(tmp_path / "keep.json"),
    ]
    command = [*TORCHRUN, "-m", "monai.bundle", "run", "--config_file", files, "--bundle_root", bundle]
    command += ["--dataset_dir", data, "--steps", 24, "--checkpoint_seconds", 0]
    kill_soon_after_a_checkpoint(command, bundle, 0.1)
    assert "Carrying on" in shell(*command).stderr
    assert_same_weights(tmp_path / "rank0", tmp_path / "rank1")
    assert facts(bundle)["processes"] == 2 and facts(bundle)["validation"]["cases"] == 3


def test_a_recipe_may_name_a_monai_network(data, tmp_path):
    arguments = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2]}
    write_bundle(
        tiny_recipe(network=TINY["lhunet"].but(target="monai.networks.nets.UNet", arguments=arguments)), tmp_path / "b"
    )
    monai_run(tmp_path / "b", "train.json", dataset_dir=data, steps=2)
    monai_run(tmp_path / "b", "train.json", "evaluate.json", dataset_dir=data)
    assert len(rows(tmp_path / "b/eval/fold_0/metrics.csv")) == 4


def test_a_slow_start_does_not_use_up_a_timed_run(data, tmp_path):
    seconds, real = [100.0], step.Learner.step

    def slow_at_first(self, *arguments):
        seconds.append(40 if len(seconds) == 1 else 2)
        return real(self, *arguments)

    with (
        mock.patch.object(step.Learner, "step", slow_at_first),
        mock.patch("shared_networks.training.schedule.Clock.__call__", lambda _: sum(seconds)),
    ):
        leanseg("train", bundle_at(tmp_path / "b"), data, "--minutes", 1)
    assert 20 <= facts(tmp_path / "b")["steps"] <= 30


def test_mirroring_follows_the_weights_and_fine_tuning_remembers_its_cases(data, tmp_path):
    first, second = bundle_at(tmp_path / "first"), bundle_at(tmp_path / "second")
    leanseg("train", first, data, "--steps", 1)
    leanseg("train", second, data, "--steps", 1, "--fold", 1, "--initial_weights", first)
    with pytest.raises(InputError, match="holds out"):
        Configs(second, ["train.json", "evaluate.json"], {"dataset_dir": data, "fold": 1}).run()
    scan = min(data.glob("imagesTr/*"))
    for axes in ([2], [0, 1, 2]):
        Segmenter(first, mirror=True, mirror_axes=axes, probabilities=True).segment(scan, tmp_path / str(len(axes)))
    np.testing.assert_array_equal(*(voxels(next(tmp_path.glob(f"{count}/*_prob.nii.gz"))) for count in (1, 3)))


def test_training_and_evaluation_see_the_same_channel_order(tmp_path):
    data, recipe = folders.write_nnunet(tmp_path / "data", shape=SMALL, channels=("T2", "T1")), tiny_recipe()
    for image in data.glob("imagesTr/*_0001.nii.gz"):
        folders.save(image, voxels(image)[::-1])
    write_bundle(recipe.but(task=recipe.task.but(channels=("T1", "T2"))), tmp_path / "b")
    inputs = [
        Configs(tmp_path / "b", files, {"dataset_dir": data})["validate#dataset"][0]["image"].as_tensor()
        for files in (["train.json"], ["train.json", "evaluate.json"])
    ]
    assert torch.equal(*inputs)


def test_new_keeps_the_ct_window_off_other_channels_and_mirrors_no_one_sided_structure(tmp_path):
    for name in "abc":
        ct, labels = folders.blobs(name, values=(1,), ct=True)
        folders.save(tmp_path / f"data/images/{name}.nii.gz", np.concatenate([ct, np.abs(ct) / 100]))
        folders.save(tmp_path / f"data/labels/{name}.nii.gz", labels)
    assert "not MR" in refusal("new", tmp_path / "data", tmp_path / "b", "--modality", "MR")
    leanseg("new", tmp_path / "data", tmp_path / "b")
    configs = Configs(tmp_path / "b", ["train.json"], {})
    assert configs["task"].intensity.zscored_channels == (1,) and configs["training"].mirror_axes == ()
