"""Logging and error reporting, shared by the entry points."""

import contextlib
import importlib.util
import logging
import sys
import warnings
from collections.abc import Iterator

LOGGERS = ("dape_d2", "fewshot", "detectron2.utils.events")


def log_to_stderr() -> None:
    logging.basicConfig(format="[%(asctime)s] %(message)s", datefmt="%H:%M:%S")
    for name in LOGGERS:
        logging.getLogger(name).setLevel(logging.INFO)
    # It would log a traceback for errors that `command` reports.
    logging.getLogger("detectron2.engine.train_loop").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", message="pkg_resources is deprecated")
    warnings.filterwarnings("ignore", message="torch.meshgrid")  # Detectron2's anchors


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Run a command's body: a problem that the user can fix exits with one message."""
    log_to_stderr()
    if importlib.util.find_spec("detectron2") is None:
        sys.exit(
            "Error: Detectron2 is missing. Get it with `conda install -c conda-forge detectron2`."
        )
    from dape_d2.errors import DapeError

    try:
        yield
    except (DapeError, OSError) as error:
        sys.exit(f"Error: {error}")
