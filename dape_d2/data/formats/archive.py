"""Zipped exports, unpacked once into the cache: workers and later jobs read the images there."""

import logging
import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from ...utils.errors import DapeError
from ...utils.files import cache_root, hash_values

MAX_BYTES = 20 * 10**9
MAX_FILES = 500_000
# Above a gigabyte, no export shrinks by this factor.
MAX_RATIO = 100
BROKEN = (EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error)

logger = logging.getLogger(__name__)


def unpack(path: Path) -> Path:
    """The folder that holds the zip's files."""
    from filelock import FileLock  # slow to import

    try:
        with zipfile.ZipFile(path, metadata_encoding="utf-8") as archive:
            members = _members(path, archive)
            key = hash_values([(name, m.CRC, m.file_size) for name, m in members.items()])[:16]
            home = cache_root().absolute() / "unpacked" / hash_values(key, path.stem)[:16]
            folder = home / (path.stem.strip(".") or "data")
            home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            logger.warning("%s is read from a copy in %s. Delete that when done.", path, home)
            with FileLock(home.with_suffix(".lock")):
                # What a kill or the user left incomplete is written again.
                lacking = {n: m for n, m in members.items() if not _is_whole(folder / n, m)}
                try:
                    _extract(path, archive, lacking, folder)
                except BaseException:
                    shutil.rmtree(home, ignore_errors=True)
                    raise
    except UnicodeDecodeError as error:
        raise DapeError(f"{path} has file names that are not UTF-8. Unpack it first.") from error
    except BROKEN as error:
        raise DapeError(f"{path}: cannot unpack it: {error}.") from error
    return folder


def _members(path: Path, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = {}
    for member in archive.infolist():
        name = PurePosixPath(stated := member.filename.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or stated[1:3] == ":/":
            raise DapeError(f"{path}: {member.filename} would lie outside the zip's folder.")
        if member.flag_bits & 1:
            raise DapeError(f"{path} has a password. Unpack it first.")
        if name.parts and not stated.endswith("/"):
            members[str(name)] = member
    # zipfile reads no more of a member than its stated size.
    limit = min(MAX_BYTES, max(10**9, MAX_RATIO * path.stat().st_size))
    if sum(member.file_size for member in members.values()) > limit or len(members) > MAX_FILES:
        raise DapeError(
            f"{path} holds over {limit / 1e9:.3g} GB or {MAX_FILES:,} files. Unpack it first."
        )
    return members


def _is_whole(file: Path, member: zipfile.ZipInfo) -> bool:
    return file.is_file() and file.stat().st_size == member.file_size


def _extract(
    path: Path, archive: zipfile.ZipFile, members: dict[str, zipfile.ZipInfo], folder: Path
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if (size := sum(m.file_size for m in members.values())) > shutil.disk_usage(folder).free:
        raise DapeError(f"{path} needs {size / 1e9:.1f} GB in {folder}, which has less room.")
    for name, member in members.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, open(file, "wb") as target:
            shutil.copyfileobj(source, target)
