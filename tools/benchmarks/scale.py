"""How time and memory grow with voxels, classes and scans: `python -m tools.benchmarks.scale DATA`.

First `lhunet_abdomen` segments a CT, and one of ten times the voxels. Then a network that only scales and classifies
each voxel, with LHU-Net's six features, shows what lies around the network.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from shared_networks.bundling.write import write_bundle
from shared_networks.inference.weights import save_weights
from shared_networks.inference.weights_paths import MODEL
from shared_networks.recipe import Network, Structure
from tools.benchmarks.file_to_file import command_for, measure, runnable_copy, scans_for
from tools.benchmarks.inputs import abdomen_ct
from tools.recipes.shipped import RECIPES


class Pointwise(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.scales, self.classifier = nn.Parameter(torch.randn(6, 1, 1, 1)), nn.Conv3d(6, classes, 1)

    def features(self, image: Tensor) -> Tensor:
        return image * self.scales

    def forward(self, image: Tensor) -> Tensor:
        return self.classifier(self.features(image))


def pointwise_bundle(name: str, classes: int, folder: Path) -> Path:
    recipe = RECIPES[name]
    task = recipe.task.but(structures=[Structure(value=value, name=f"s{value}") for value in range(1, classes)])
    network = Network(
        target="tools.benchmarks.scale.Pointwise", arguments={"classes": classes}, patch_size=recipe.network.patch_size
    )
    write_bundle(recipe.but(task=task, network=network, profile=None), folder)
    torch.manual_seed(0)
    built = network.build()
    save_weights(folder / MODEL, built.state_dict(), built, task)
    return folder


def ten_times(data: Path, folder: Path) -> None:
    """Both are warm: a first run of each builds its engines."""
    bundle, seconds = runnable_copy("lhunet_abdomen", folder), []
    for slices in (134, 1340):
        command = command_for("leanseg", bundle, [abdomen_ct(data, folder, slices)[0]], folder / f"real{slices}")
        _, (warm, peak) = (measure([*command, "--overwrite"], folder / "cache", folder / "log") for _ in range(2))
        seconds.append(warm)
        print(
            f"| `lhunet_abdomen`, 512×512×{slices}: {warm / seconds[0]:.1f} times as long | {warm:.1f} | {peak:.2f} |",
            flush=True,
        )


def main(data: Path, folder: Path) -> None:
    jobs = [("CT, 512×512×134, 14 classes", "lhunet_synapse", 14, abdomen_ct(data, folder)[0])]
    jobs += [("the same, 100 classes", "lhunet_synapse", 100, jobs[0][3])]
    jobs += [("CT, 512×512×1340, 14 classes", "lhunet_synapse", 14, abdomen_ct(data, folder, 1340)[0])]
    for count in (100, 1000):
        scans = folder / str(count)
        scans.mkdir()
        for index in range(count):
            shutil.copy(scans_for("hippocampus", data, folder)[0], scans / f"{index}.nii.gz")
        jobs.append((f"{count:,} hippocampus crops", "lhunet_hippocampus", 3, scans))
    print("| Input | Seconds | Peak GiB |\n|---|--:|--:|")
    ten_times(data, folder)
    for index, (title, name, classes, scans) in enumerate(jobs):
        bundle = pointwise_bundle(name, classes, folder / f"bundle{index}")
        command = [*command_for("leanseg", bundle, [scans], folder / f"out{index}"), "--engine=plain"]
        seconds, peak = measure(command, folder / "cache", folder / "log")
        print(f"| {title} | {seconds:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="leanseg-") as scratch:
        main(Path(sys.argv[1]), Path(scratch))
