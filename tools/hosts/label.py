"""Install MONAI Label, and have its stock bundle app segment, fine-tune and segment again, on loopback."""

import json
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import psutil
import requests
import torch
from torch import Tensor

from shared_networks.bundling.workflow import Configs
from shared_networks.inference.weights import read_weights
from shared_networks.inference.weights_paths import MODEL
from shared_networks.scans.read import read_header, read_mask
from shared_networks.scans.scan import Scan
from tools.hosts import environment as env

CASES = 5


class Server:
    def __init__(self, port: int, log: Path) -> None:
        self.address, self.log, self.session = f"http://127.0.0.1:{port}", log, requests.Session()
        self.session.trust_env = False  # no proxy

    def ask(self, method: str, path: str, **how: Any) -> requests.Response:
        answer = self.session.request(method, self.address + path, timeout=3600, **how)
        if not answer.ok:
            raise SystemExit(f"{method} {path} gave {answer.status_code}:\n{self.log.read_text()[-6000:]}")
        return answer

    def mask(self, model: str, case: str, path: Path) -> Scan:
        path.write_bytes(self.ask("POST", f"/infer/{model}", params={"image": case, "output": "image"}).content)
        return read_mask(path)


@contextmanager
def serving(python: Path, app: Path, studies: Path, model: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(port := probe.getsockname()[1], app.parent / "server.log")
    words = [python, "-m", "monailabel.main", "start_server", "--app", app, "--studies", studies]
    words += ["--host", "127.0.0.1", "--port", port, "--conf", "models", model]
    words += ["--conf", "zoo_source", "local", "--conf", "sam2", "false"]  # or it would ask the zoo, and fetch SAM 2
    with server.log.open("w") as log:
        how: Any = {"stdout": log, "stderr": log, "cwd": app.parent, "env": env.variables()}
        process = subprocess.Popen(list(map(str, words)), **how)
    try:
        while process.poll() is None:
            with suppress(requests.ConnectionError):
                server.ask("GET", "/info/")
                break
            time.sleep(1)
        else:
            raise SystemExit(f"The server did not start:\n{server.log.read_text()[-6000:]}")
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*psutil.Process(process.pid).children(recursive=True), process):
                each.kill()
        process.wait()


def write_studies(scan: Path, folder: Path) -> None:
    """The scan, and copies with a little noise."""
    folder.mkdir()
    image = nibabel.nifti1.load(scan)
    voxels, generator = image.get_fdata(dtype=np.float32), np.random.default_rng(0)
    nibabel.save(image, folder / "case0.nii.gz")
    for case in range(1, CASES):
        noisy = voxels + generator.normal(0, voxels.std() / 50, voxels.shape).astype(np.float32)
        nibabel.save(nibabel.Nifti1Image(noisy, read_header(scan).grid.affine), folder / f"case{case}.nii.gz")


def fine_tune(server: Server, model: str, work: Path) -> None:
    """From Label's own masks, submitted as a viewer does, with the options that its panel sends."""
    for case in (f"case{index}" for index in range(CASES)):
        server.mask(model, case, path := work / f"{case}.nii.gz")
        files = {"label": (path.name, path.read_bytes())}
        server.ask("PUT", "/datastore/label", params={"image": case, "tag": "final"}, files=files)
    panel = server.ask("GET", "/info/").json()["trainers"][model]["config"]
    options = {key: value[0] if isinstance(value, list) else value for key, value in panel.items()}
    server.ask("POST", f"/train/{model}", json=options | {"max_epochs": 1, "multi_gpu": False, "run_id": "run"})
    while (task := server.ask("GET", "/train/").json())["status"] in ("SUBMITTED", "RUNNING"):
        time.sleep(2)
    if task["status"] != "DONE":
        raise SystemExit(f"Training failed:\n{server.log.read_text()[-6000:]}")


def likeness(one: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    """The cosine between two networks' kernels and matrices."""
    flat = [torch.cat([t.flatten() for t in state.values() if t.ndim > 1]) for state in (one, other)]
    return float(torch.cosine_similarity(flat[0], flat[1], dim=0))


def check_fine_tuned(bundle: Path, shipped: Path) -> None:
    """A run from scratch would stay nearer to the weights that the config's seed gives."""
    facts, tuned = json.loads((bundle / "models/training.json").read_bytes()), read_weights(bundle / MODEL)[0]
    fresh = Configs(bundle, ["train.json"], {})["network_def"].state_dict()
    near, far = likeness(tuned, read_weights(shipped)[0]), likeness(tuned, fresh)
    env.expect(
        facts["fine_tuned"] and near > far,
        f"{facts['steps']} steps from the shipped weights, to a Dice of {facts['validation']['dice']:.3f}: the cosine "
        f"is {near:.2f} with those, and {far:.2f} with fresh ones",
    )
    kept = [path.read_bytes() for path in bundle.glob("runs/replaced-*.pt")]
    env.expect(kept == [shipped.read_bytes()], "the shipped weights were replaced, and are kept in runs/")


def main() -> None:
    given = env.arguments(__doc__, "a 3D NIfTI file")
    python = env.environment_with("monai-label", given.fresh)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        env.run(python, "-m", "monailabel.main", "apps", "--download", "--name", "monaibundle", "--output", work)
        app, studies = work / "monaibundle", work / "studies"
        bundle = env.unpacked(given.bundle, app / "model")
        write_studies(given.scan or env.DEMO, studies)
        shipped, before = Path(shutil.copy(bundle / MODEL, work)), env.files_of(bundle)
        with serving(python, app, studies, bundle.name) as server:
            first = server.mask(bundle.name, "case0", work / "first.nii.gz")
            env.compare("Label's mask", first, env.segmented(bundle, studies / "case0.nii.gz", work / "shipped"))
            named = server.ask("GET", "/info/").json()["models"][bundle.name]["labels"]
            env.expect(set(np.unique(first.voxels)) <= {0, *named.values()}, f"Label names each value: {named}")
            env.expect(env.files_of(bundle) == before, "the bundle wrote nothing itself")

            fine_tune(server, bundle.name, work)
            check_fine_tuned(bundle, shipped)
            second = server.mask(bundle.name, "case0", work / "second.nii.gz")
            changed = np.count_nonzero(second.voxels != first.voxels)
            env.expect(changed > 0, f"Label serves the new weights: {changed} voxels changed")
            env.compare("Label's new mask", second, env.segmented(bundle, studies / "case0.nii.gz", work / "tuned"))


if __name__ == "__main__":
    main()
