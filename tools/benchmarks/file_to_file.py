"""Time segmenting, file to file and with peak memory, beside stock MONAI and nnU-Net in the same run.

    pip install '.[benchmark]'
    python -m tools.benchmarks.file_to_file DATA [--inputs ct cine] [--runs nnunet stock leanseg-cold monai-warm]

DATA holds the real scans: Task04_Hippocampus, ACDC, BraTS2018, LA2018 and abdomen. Bundles without weights get
untrained ones. A cold run starts with an empty engine cache, and a warm run with what the runs before it left.
Each ratio is to nnU-Net with the bundle's patch and spacing, but `abdomen` is set beside the nnU-Net run of `ct`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np

from tools.benchmarks.inputs import abdomen_ct, heart_cine

BUNDLES = {
    "hippocampus": "lhunet_hippocampus",
    "acdc": "lhunet_acdc",
    "brats": "lhunet_brats2018",
    "la": "lhunet_la",
    "ct": "lhunet_synapse",
    "abdomen": "lhunet_abdomen",
    "cine": "lhunet_heart",
}
PEERS = ["nnunet", "stock"]
RUNS = PEERS + [f"{door}-{cache}" for door in ("leanseg", "monai", "Segmenter") for cache in ("cold", "warm")]

_SEGMENTER = "import sys, shared_networks as s; s.Segmenter(sys.argv[1]).segment(*sys.argv[2:])"


def scans_for(name: str, data: Path, folder: Path) -> list[Path]:
    """One scan, as one file a channel."""
    if name in ("ct", "abdomen"):
        return [abdomen_ct(data, folder)[0]]
    if name == "cine":
        return heart_cine(data, folder)[:1]
    if name == "brats":
        case = min(data.glob("BraTS2018/*/HGG/*"))
        return [next(case.glob(f"*_{channel}.nii*")) for channel in ("t1", "t1ce", "t2", "flair")]
    if name == "la":
        import h5py

        with h5py.File(min(data.glob("LA2018/*/*/*.h5"))) as file:
            crop = file["image"][()]
        whole = np.pad(crop - crop.min(), [(0, 576 - side) for side in crop.shape[:2]] + [(0, 0)], "symmetric")
        nibabel.save(
            nibabel.Nifti1Image((whole * 20).astype(np.int16), np.diag([-0.625, -0.625, 0.625, 1])),
            folder / "la.nii.gz",
        )
        return [folder / "la.nii.gz"]
    pattern = "Task04_Hippocampus/imagesTr/h*" if name == "hippocampus" else "ACDC/*/training/*/*[0-9].nii.gz"
    return [min(data.glob(pattern))]


def runnable_copy(name: str, folder: Path) -> Path:
    """A shipped bundle, with untrained weights if it has none."""
    import torch

    from shared_networks.bundling.locate import SHIPPED
    from shared_networks.inference.weights import save_weights
    from shared_networks.inference.weights_paths import MODEL
    from tools.recipes.shipped import RECIPES

    bundle = Path(shutil.copytree(SHIPPED / name, folder / name, ignore=shutil.ignore_patterns("runs", "eval")))
    if not (bundle / MODEL).exists() and not RECIPES[name].weights_from:
        torch.manual_seed(0)
        network = RECIPES[name].network.build()
        save_weights(bundle / MODEL, network.state_dict(), network, RECIPES[name].task)
    return bundle


def command_for(run: str, bundle: Path, scans: list[Path], out: Path) -> list:
    given = scans[0].parent if len(scans) > 1 else scans[0]
    monai = ["--config_file", bundle / "configs/inference.json", "--bundle_root", bundle]
    return {
        "leanseg": ["-m", "shared_networks.cli", "segment", bundle, given, out],
        "monai": ["-m", "monai.bundle", "run", *monai, "--dataset_dir", given, "--output_dir", out],
        "Segmenter": ["-c", _SEGMENTER, bundle, given, out],
        "stock": ["-m", "tools.benchmarks.peers", "monai", bundle, out, *scans],
        "nnunet": ["-m", "tools.benchmarks.peers", "nnunet", bundle, out, *scans],
    }[run.partition("-")[0]]


def measure(command: list, cache: Path, log: Path, packages: Path | None = None) -> tuple[float, float]:
    """Seconds, and peak GiB as Linux counts them."""
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    if packages:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), str(packages)]))
    with log.open("w") as output:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *command], env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(log.read_text())
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def benchmark(name: str, options: argparse.Namespace, folder: Path, nnunet_seconds: dict[str, float]) -> None:
    scans, bundle = scans_for(name, options.data, folder), runnable_copy(BUNDLES[name], folder)
    cache, compared = folder / "cache", "ct" if name == "abdomen" else name
    for run in sorted(options.runs, key=RUNS.index):
        if run in PEERS and name != compared:
            continue
        if run.endswith("cold"):
            shutil.rmtree(cache, ignore_errors=True)
        given = sorted(folder.glob("phase_*")) if run in PEERS and name == "cine" else scans  # they take no 4D file
        out, log, packages = folder / run, folder / f"{run}.log", options.packages if run == "nnunet" else None
        seconds, peak = measure(command_for(run, bundle, given, out), cache, log, packages)
        if run in PEERS:
            peer = json.loads(log.read_text().splitlines()[-1])
            seconds, network, windows = seconds + peer["added"], peer["network"], peer["windows"]
            note = "network timed on a sample of windows" if peer["added"] else ""
        else:
            record = json.loads((out / "run.json").read_text())
            (scan,) = record["scans"]
            network = scan["seconds"]["network"]
            rest, windows = record["seconds"] - network, f"{scan['windows_run']} + {scan['windows_skipped']} skipped"
            note = f"{record['engine']}; {rest:.1f} s outside the network and start-up"
        if run == "nnunet":
            nnunet_seconds[name] = seconds
        ratio = f"{nnunet_seconds[compared] / seconds:.1f}" if compared in nnunet_seconds else ""
        row = (name, run, f"{seconds:.1f}", ratio, f"{network:.1f}", f"{peak:.2f}", windows, note)
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--inputs", nargs="+", choices=list(BUNDLES), default=list(BUNDLES))
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["nnunet", "leanseg-cold", "leanseg-warm"])
    parser.add_argument("--packages", type=Path, help="a folder that holds nnU-Net, if it is not installed")
    arguments = parser.parse_args()
    print("| Input | Run | Seconds | Times as fast as nnU-Net | In the network | Peak GiB | Windows | |")
    print("|---|---|--:|--:|--:|--:|--:|---|")
    baseline: dict[str, float] = {}
    for name in sorted(arguments.inputs, key=list(BUNDLES).index):
        with tempfile.TemporaryDirectory(prefix="leanseg-") as folder:
            benchmark(name, arguments, Path(folder), baseline)
