"""A bundle as the archive that `monai.bundle download` takes, and back."""

import re
import shutil
import tempfile
import urllib.error
import urllib.parse
import urllib.request
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from shared_networks.bundling.workflow import Configs, read_config, search_of
from shared_networks.errors import InputError
from shared_networks.files import SCRATCH_PREFIX, atomic, cache_dir, file_sha256, write_text
from shared_networks.inference.weights_paths import MODEL, weights_home

MAX_BUNDLE_BYTES = 4 * 2**30  # packed, and unpacked
_PACKAGE = Path(__file__).parents[1]
# Named one by one, so that no run, mask or export gets in.
_PACKED = ["configs/*.json", "configs/logging.conf", "docs/README.md", "docs/overlay.png", "LICENSE"]
_PACKED += ["scripts/**/*.py", "template/NOTICE.md"]
_WEIGHTS = (Path("models/model.pt"), Path("models/training.json"))
_ABSOLUTE_PATH = re.compile(r"""(?<!\+ )["']((?:/[^/"']+/|[A-Za-z]:\\\\)[^"']*)""")  # but not an ending that is added
_SOURCES = (".py", ".html", ".css", ".js", ".json")


def pack(root: Path, out: Path) -> Path:
    """Write `<name>_v<version>.zip` and its `.sha256` into `out`. The same bundle always gives the same bytes."""
    metadata = read_config(root / "configs/metadata.json")
    name, version = metadata["name"], metadata["version"]
    if not re.fullmatch(r"\w[\w.-]*", f"{name}.{version}") or "_v" in name:
        raise InputError(
            f"{root}/configs/metadata.json: an archive cannot be named {name}_v{version}. Keep the name and version to "
            "letters, digits, dots, dashes and underscores, and keep _v out of the name."
        )
    home = weights_home(root)  # an archive stands alone, so it holds the weights that its bundle borrows
    if (home / MODEL).exists():
        Configs(root, ["inference.json"], {})["network"]  # weights that would be refused are not published
    members = {path.relative_to(root): path for pattern in _PACKED for path in root.glob(pattern)}
    members |= {path: home / path for path in _WEIGHTS if (home / path).exists()}
    if search := search_of(root):
        members[Path(search.template)] = root / search.template
    members |= {
        path.relative_to(_PACKAGE.parent): path
        for path in _PACKAGE.rglob("*")
        if path.suffix in _SOURCES and path.relative_to(_PACKAGE).parts[0] != "bundles"
    }
    for member, path in members.items():
        if member.parts[0] == "configs" and path.suffix == ".json":
            _check_no_paths(path)
    archive = out / f"{name}_v{version}.zip"
    with atomic(archive) as scratch, zipfile.ZipFile(scratch, "w") as zipped:
        for member, path in sorted(members.items()):
            entry = zipfile.ZipInfo(f"{name}/{member.as_posix()}")
            entry.external_attr = 0o100644 << 16
            zipped.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    write_text(out / f"{archive.name}.sha256", f"{file_sha256(archive)}  {archive.name}\n")
    return archive


def _check_no_paths(path: Path) -> None:
    """A folder's name may tell of a ward or a patient."""
    if read_config(path).get("dataset_dir"):
        raise InputError(f"{path} names a dataset_dir, which may tell of patients. Set it to null, and pack again.")
    if found := _ABSOLUTE_PATH.search(path.read_text(encoding="utf-8", errors="replace")):
        raise InputError(f"{path} holds a path of this machine, {found[1]}. Take it out, and pack again.")


def fetch(url: str) -> Path:
    """The folder of the archive at `url`, checked against `#sha256=...` or else the `.sha256` file beside it."""
    url, _, fragment = url.partition("#sha256=")
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=cache_dir("bundles")) as folder:
        scratch, parts = Path(folder), urllib.parse.urlsplit(url)
        if not fragment:
            sums = parts._replace(path=f"{parts.path}.sha256").geturl()
            fragment = _download(sums, scratch / "sum", 4096).read_text(errors="replace")[:64]
        if not re.fullmatch("[0-9a-f]{64}", expected := fragment.lower()):
            raise InputError(f"{url}: its checksum is not a SHA-256. Ask its publisher for the .sha256 file.")
        home = cache_dir("bundles") / expected
        archive = home.with_suffix(".zip")
        if parts.scheme == "file" or not archive.exists() or file_sha256(archive) != expected:
            fetched = _download(url, scratch / "bundle.zip", MAX_BUNDLE_BYTES)  # one at hand is checked every time
            if file_sha256(fetched) != expected:
                raise InputError(f"{url} does not match its checksum, so it is damaged or was changed. Fetch it again.")
            fetched.replace(archive)
        with FileLock(home.with_suffix(".lock")):
            _unpack(archive, home, url)
    if len(found := list(home.glob("*/configs"))) != 1:
        raise InputError(f"{url} does not hold one bundle. Make archives with `leanseg pack`.")
    return found[0].parent


def _download(url: str, path: Path, limit: int) -> Path:
    try:
        with urllib.request.urlopen(url, timeout=60) as response, path.open("wb") as file:
            while chunk := response.read(2**20):
                if file.tell() + file.write(chunk) > limit:
                    raise InputError(f"{url} is past the limit of {limit:,} bytes. Check the address.")
    except urllib.error.URLError as error:
        raise InputError(f"{url} cannot be fetched: {error.reason}. An archive needs its .sha256 beside it.") from None
    return path


def _unpack(archive: Path, folder: Path, url: str) -> None:
    """Unless the folder already holds just these files."""
    try:
        with zipfile.ZipFile(archive) as zipped:
            entries = [entry for entry in zipped.infolist() if not entry.is_dir()]
            if sum(entry.file_size for entry in entries) > MAX_BUNDLE_BYTES:
                raise InputError(f"{url} unpacks past the limit of {MAX_BUNDLE_BYTES:,} bytes. Check the address.")
            files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
            held = {path.relative_to(folder).as_posix(): zlib.crc32(path.read_bytes()) for path in files}
            if held != {entry.filename: entry.CRC for entry in entries}:
                shutil.rmtree(folder, ignore_errors=True)
                zipped.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError) as error:
        raise InputError(f"{url} is not a whole zip archive: {error}. Fetch it again.") from None
