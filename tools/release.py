"""Build a release in the form that `monai.bundle download --source github` reads.

    python -m tools.release OUT OWNER/REPOSITORY/TAG

Upload OUT/*.zip and their checksums to that release, and commit OUT/models/model_info.json under that tag.
"""

import argparse
from pathlib import Path

from shared_networks.bundling.archive import pack
from shared_networks.bundling.locate import SHIPPED
from shared_networks.files import file_sha256, write_json


def build_release(out: Path, owner: str, repository: str, tag: str) -> None:
    address = f"https://github.com/{owner}/{repository}/releases/download/{tag}"
    archives = [pack(configs.parent, out) for configs in sorted(SHIPPED.glob("*/configs"))]
    index = {
        archive.stem: {"checksum": file_sha256(archive), "hash_type": "sha256", "source": f"{address}/{archive.name}"}
        for archive in archives
    }
    write_json(out / "models/model_info.json", index)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("repo", metavar="OWNER/REPOSITORY/TAG")
    arguments = parser.parse_args()
    if arguments.repo.count("/") != 2:
        parser.error("give the release as OWNER/REPOSITORY/TAG")
    build_release(arguments.out, *arguments.repo.split("/"))
