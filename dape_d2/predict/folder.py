"""The folder of a `dape predict` run: its lock, and what an earlier run has left in it."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby, islice
from pathlib import Path

from filelock import FileLock, Timeout

from ..data.dataset import Record
from ..evaluation.predictions import PREDICTIONS_FILE, read_records, to_line
from ..utils.errors import DapeError
from ..utils.files import atomic_path, hash_file
from .journal import JOURNAL_FILE, Journal, read_journal
from .outputs import SHARES_FOLDER, Plan
from .saving.updates import check_replaceable

LOCK_FILE = ".predict.lock"
# What `atomic_path` leaves when its process is killed.
TEMPORARY = ".[0-9a-f]*.[0-9]*.tmp"
CHOICE = "Choose another --out, or pass --overwrite."
# For files from before these were settings.
UNSTATED = {"masks": False, "pictures": True}

logger = logging.getLogger(__name__)


class Mismatch(Exception):
    """Why earlier results are not this run's."""


@contextmanager
def open_folder(
    plan: Plan, settings: Record, overwrite: bool
) -> Iterator[tuple[Journal, set[str]]]:
    """Lock the folder. Yield its journal, and the inputs that need no more work.

    Args:
        settings: all that decides the results, besides the inputs.
    """
    plan.out.mkdir(parents=True, exist_ok=True)
    with _locked(plan.out):
        check_replaceable(plan.out, plan.formats, overwrite)
        done = _prepare(plan, settings, overwrite)
        with closing(Journal(plan.out / JOURNAL_FILE)) as journal:
            if journal.images:
                logger.info("Going on from the %d images that are saved.", journal.images)
            yield journal, done
        shutil.rmtree(plan.out / SHARES_FOLDER, ignore_errors=True)


def gather(shares: Iterable[Plan], journal: Journal, out: Path) -> set[str]:
    """Take in the results of finished runs, and return the inputs that they did whole."""
    done, failed = set[str](), set[str]()
    for share in shares:
        records = islice(read_records(share.out / PREDICTIONS_FILE), 1, None)
        for (file, is_error), own in groupby(records, lambda r: (r["file"], "error" in r)):
            (failed if is_error else done).add(file)
            for record in islice(own, 0 if is_error else sum(1 for _ in journal.lines(file)), None):
                journal.add(record)
        for path in (path for file in share.pictures for path in share.existing(file)):
            (target := out / path.relative_to(share.out)).parent.mkdir(exist_ok=True)
            path.replace(target)
    return done - failed


@contextmanager
def _locked(out: Path) -> Iterator[None]:
    try:
        held = FileLock(out / LOCK_FILE, blocking=False).acquire()
    except Timeout as error:
        raise DapeError(f"Another `dape predict` is writing to {out}.") from error
    with held:
        try:
            yield
        finally:  # filelock does not take a lock on a file that has been removed
            (out / LOCK_FILE).unlink(missing_ok=True)


def _prepare(plan: Plan, settings: Record, overwrite: bool) -> set[str]:
    """Leave a journal of the results that this run would give, and no other in their way."""
    journal, final = plan.out / JOURNAL_FILE, plan.out / PREDICTIONS_FILE
    # A finished run is taken up like any other: a kill may come just after its last write.
    earlier, read = (journal, read_journal) if journal.exists() else (final, read_records)
    begun: set[str] = set()
    done: set[str] = set()
    resumes = earlier.exists() and not (overwrite and earlier == final)
    if resumes:
        try:
            begun, done = _check(read(earlier), plan, settings)
        except Mismatch as cause:
            if not overwrite:
                raise DapeError(f"{earlier} exists, and {cause}. {CHOICE}") from None
            logger.info("Starting afresh: %s exists, but %s.", earlier, cause)
        resumes = bool(begun)
    if not resumes and overwrite:
        final.unlink(missing_ok=True)
        journal.unlink(missing_ok=True)
    # An entry is saved before its picture, so these are not this run's.
    for path in (
        path for file in plan.pictures if file not in begun for path in plan.existing(file)
    ):
        if not overwrite:
            raise DapeError(f"{path} exists. {CHOICE}")
        path.unlink()
    for path in [*plan.out.glob(TEMPORARY), *plan.out.glob(f"*.pages/{TEMPORARY}")]:
        path.unlink()
    if not (resumes and earlier == journal):
        with atomic_path(journal) as temporary, temporary.open("wb") as file:
            file.writelines(map(to_line, read(earlier) if resumes else [settings]))
    return done


def _check(records: Iterator[Record], plan: Plan, settings: Record) -> tuple[set[str], set[str]]:
    """The inputs that have entries, and those of them that are finished."""
    begun, unfinished = set(), set()
    try:
        stated = next(records, {})
        if "model" not in stated:
            raise ValueError
        for record in records:
            if "error" in record:  # its cause may have been put right
                unfinished.add(record["file"])
                continue
            if (file := record["file"]) not in begun:
                _check_settings(UNSTATED | stated, settings)
                _check_input(record, plan)
                begun.add(file)
            # Whether a page was the last shows only when the file is read, and so does
            # whether a frame was, unless the video's copy is there.
            whole = (
                is_written(plan.out / record["picture"]) if plan.draws else "frame" not in record
            )
            if "page" in record or not whole:
                unfinished.add(file)
    except (KeyError, TypeError, ValueError):
        raise Mismatch("does not say how it was made") from None
    return begun, begun - unfinished


def _check_settings(stated: Record, settings: Record) -> None:
    if stated["model"] != settings["model"]:
        raise Mismatch("is of another model or config, or another version of DAPE")
    if stated["classes"] != settings["classes"]:
        names = ", ".join(c["name"] for c in stated["classes"])
        raise Mismatch(f"was made for other classes: {names}")
    for key, value in settings.items():
        if stated[key] != value:
            raise Mismatch(f"was made with {key} {stated[key]}, not {value}")


def _check_input(entry: Record, plan: Plan) -> None:
    file = entry["file"]
    if file not in plan.pictures:
        raise Mismatch(f"holds results for {file}, which is not among the inputs")
    if entry["picture"] != plan.picture(file, entry.get("page")):
        raise Mismatch(f"another input has taken the name of {entry['picture']}")
    try:
        if hash_file(file) != entry["sha256"]:
            raise Mismatch(f"{file} has changed since")
    except OSError as error:
        raise Mismatch(f"{file} can no longer be read") from error


def is_written(picture: Path) -> bool:
    """A power cut leaves the latest files empty."""
    return picture.is_file() and picture.stat().st_size > 0
