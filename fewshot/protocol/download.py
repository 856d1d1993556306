"""Fetching benchmarks from their publishers."""

import hashlib
import json
import logging
import shutil
import tarfile
import tempfile
import zipfile
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from filelock import FileLock
from torchvision.datasets.voc import DATASET_YEAR_DICT

from dape_d2.data.dataset import read_lines
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import write_text
from dape_d2.utils.progress import track

CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 60

logger = logging.getLogger(__name__)


class Source(NamedTuple):
    """An archive or a JSON file.

    Attributes:
        md5: empty for JSON files whose publisher gives none; they must parse instead.
        folder: where its content goes, under the data root.
        inner: the archive's top folder, if that is to be left out.
    """

    url: str
    md5: str = ""
    folder: str = ""
    inner: str = ""


def _voc(part: str) -> Source:
    return Source(DATASET_YEAR_DICT[part]["url"], DATASET_YEAR_DICT[part]["md5"], inner="VOCdevkit")


def _coco(name: str, md5: str) -> Source:
    return Source(f"http://images.cocodataset.org/{name}.zip", md5, "coco")


def _tfa(name: str) -> Source:
    folder = "cocosplit/datasplit"
    return Source(f"http://dl.yf.io/fs-det/datasets/{folder}/{name}.json", folder=folder)


# Annotations come last, since their presence marks a benchmark as complete.
SOURCES = {
    "voc07": [_voc("2007"), _voc("2007-test")],
    "voc": [_voc("2007"), _voc("2007-test"), _voc("2012")],
    "coco14": [
        _coco("zips/train2014", "0da8c0bd3d6becc4dcb32757491aca88"),
        _coco("zips/val2014", "a3d79f5ed8d289b7a7554ce06a5782b3"),
        _tfa("trainvalno5k"),
        _tfa("5k"),
    ],
    "coco17": [
        _coco("zips/train2017", "cced6f7f71b7629ddf16f17bbcfab6b2"),
        _coco("zips/val2017", "442b8da7639aecaf257c1dceb8ba8c80"),
        _coco("annotations/annotations_trainval2017", "f4bbac642086de4f52a3fdda2de5fa2c"),
    ],
}


def download_benchmark(name: str, root: Path) -> None:
    """Fetch, verify and unpack a benchmark under `root`. Files already there are left alone."""
    if name not in SOURCES:
        raise DapeError(f"Cannot download {name!r}; choose from {', '.join(SOURCES)}.")
    archives = root / "archives"
    archives.mkdir(parents=True, exist_ok=True)
    with FileLock(archives / ".lock"):
        for source in SOURCES[name]:
            file = archives / source.url.rsplit("/", 1)[1]
            listing = root / ".unpacked" / f"{file.name}.txt"
            if listing.exists() and all((root / line).exists() for line in read_lines(listing)):
                continue
            if not file.exists():
                _download(source, file)
            elif not _is_intact(file, source.md5):
                raise DapeError(f"{file} is corrupted. Delete it to fetch it again.")
            logger.info("Unpacking %s", file)
            write_text(listing, "\n".join(_lay_out(source, file, root)))
    logger.info("%s is ready in %s. You may delete %s.", name, root, archives)


def _download(source: Source, file: Path) -> None:
    partial = file.with_name(f"{file.name}.part")
    advice = f"A copy from elsewhere will do, if saved as {file}."
    logger.info("Fetching %s", source.url)
    try:
        _continue(source.url, partial)
    except (OSError, HTTPException) as error:
        raise DapeError(f"{source.url}: {error}\nRun this again to resume. {advice}") from error
    if not _is_intact(partial, source.md5):
        partial.unlink()
        raise DapeError(f"{source.url} arrived corrupted. Run this again. {advice}")
    partial.rename(file)


def _continue(url: str, partial: Path) -> None:
    """Append the rest of the file, or start again if the server sends all of it."""
    start = partial.stat().st_size if partial.exists() else 0
    try:
        response = urlopen(
            Request(url, headers={"Range": f"bytes={start}-"}), None, TIMEOUT_SECONDS
        )
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to fetch
        raise
    mode = "ab" if response.status == HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, partial.open(mode) as out:
        for _ in track(range(0, response.length or 0, CHUNK_BYTES), "MiB"):
            out.write(response.read(CHUNK_BYTES))
        if response.length:
            raise ConnectionError(f"the connection closed {response.length} bytes early")
        shutil.copyfileobj(response, out)  # if the server gave no length


def _is_intact(file: Path, md5: str) -> bool:
    with file.open("rb") as content:
        if md5:
            return hashlib.file_digest(content, "md5").hexdigest() == md5
        try:
            json.load(content, object_hook=lambda _: None)
        except ValueError:
            return False
    return True


def _lay_out(source: Source, file: Path, root: Path) -> list[str]:
    """Returns the files' names within `root`."""
    names = []
    # Unpacked aside and then moved, so that no half-written file is ever taken for a whole one.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        if file.suffix == ".tar":
            with tarfile.open(file) as tar:
                tar.extractall(scratch, filter="data")
        elif file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                archive.extractall(scratch)
        else:
            shutil.copy(file, scratch)
        top = Path(scratch, source.inner)
        # VOC's image lists go last, since their presence marks a part as complete.
        for path in sorted(top.rglob("*"), key=lambda path: "ImageSets" in path.parts):
            if path.is_file():
                names.append(str(source.folder / path.relative_to(top)))
                if not (target := root / names[-1]).exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.move(path, target)
    return names
