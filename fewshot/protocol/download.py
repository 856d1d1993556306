"""Fetching benchmarks from their publishers."""

import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

from torchvision.datasets.utils import download_url
from torchvision.datasets.voc import DATASET_YEAR_DICT

from dape_d2.errors import DapeError


class Archive(NamedTuple):
    url: str
    md5: str


def _voc_archives(*parts: str) -> list[Archive]:
    return [Archive(DATASET_YEAR_DICT[p]["url"], DATASET_YEAR_DICT[p]["md5"]) for p in parts]


ARCHIVES = {
    "voc07": _voc_archives("2007", "2007-test"),
    "voc": _voc_archives("2007", "2007-test", "2012"),
}


def download_benchmark(name: str, root: Path) -> None:
    """Fetch, verify and unpack a benchmark under `root`. Files already there are left alone."""
    if name not in ARCHIVES:
        raise DapeError(f"Cannot download {name!r}; choose from {', '.join(ARCHIVES)}.")
    for url, md5 in ARCHIVES[name]:
        archive = root / "archives" / url.rsplit("/", 1)[1]
        try:
            download_url(url, archive.parent, archive.name, md5)
        except (OSError, RuntimeError) as error:
            raise DapeError(
                f"{url}: {error}\nA copy from elsewhere will do, if saved as {archive}."
            ) from error
        _unpack(archive, root)


def _unpack(archive: Path, root: Path) -> None:
    with tempfile.TemporaryDirectory(dir=root) as scratch, tarfile.open(archive) as tar:
        tar.extractall(scratch, filter="data")
        devkit = Path(scratch, "VOCdevkit")
        # Image lists go last, since their presence marks a part as complete.
        for file in sorted(devkit.rglob("*"), key=lambda path: "ImageSets" in path.parts):
            target = root / file.relative_to(devkit)
            if file.is_file() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
