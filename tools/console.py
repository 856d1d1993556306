"""Start-up, logging and error reporting, shared by the entry points."""

import atexit
import contextlib
import ctypes
import gc
import importlib
import importlib.util
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator

PACKAGES = ("dape_d2", "fewshot")
# Libraries that print past `logging` and `warnings`. We name a broken image or download ourselves.
QUIET = {"OPENCV_LOG_LEVEL": "SILENT", "HF_HUB_VERBOSITY": "error"}
# glibc's M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes.
MALLOC_OPTIONS = {-1: 256 << 20, -3: 32 << 20}
NO_DETECTRON2 = "Error: Detectron2 is missing, and it is not on PyPI. Run: dape install-detectron2"


def log_to_stderr() -> None:
    logging.basicConfig(format="[%(asctime)s] %(message)s", datefmt="%H:%M:%S")
    for name in (*PACKAGES, "detectron2.utils.events"):
        logging.getLogger(name).setLevel(logging.INFO)
    # They would add a traceback or a second message to errors that `command` reports.
    for name in ("detectron2.engine.train_loop", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # What a user should know is logged. Warnings are for developers, who can set $PYTHONWARNINGS.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        os.environ["PYTHONWARNINGS"] = "ignore"  # new processes import before they can be set up
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def command(models: bool = True) -> Iterator[None]:
    """Run a command's body: a problem that the user can fix exits with one message.

    Args:
        models: whether it needs any. Without them, it need not wait seconds for PyTorch to load.
    """
    log_to_stderr()
    if importlib.util.find_spec("detectron2") is None:
        sys.exit(NO_DETECTRON2)
    if isinstance(sys.stdout, io.TextIOWrapper):  # for names that its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    # Imports and annotations make millions of objects and no garbage; training does make some.
    gc.disable()
    try:
        if models:
            _import_models()
            gc.enable()
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as in `dape table | head`; Typer ends quietly
        raise
    except Exception as error:
        from dape_d2.utils.errors import explain

        if (message := explain(error)) is None:
            raise
        sys.exit(f"Error: {message}")
    finally:
        gc.enable()


@contextlib.contextmanager
def quick_exit() -> Iterator[None]:
    """After a success, end the process without the two seconds that freeing PyTorch takes.

    Threads are joined and the libraries' exit handlers run first. Files that are still open are
    not flushed, so this is not for a process that runs a user's code.
    """
    atexit.register(_end_process)
    try:
        yield
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            atexit.unregister(_end_process)
        raise


def _end_process() -> None:
    logging.shutdown()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(0)


def _import_models() -> None:
    if "fewshot.config" not in sys.modules:
        _reuse_freed_memory()
        importlib.import_module("fewshot.config").fewshot_defaults()
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton reports what is left as a leak


def _reuse_freed_memory() -> None:
    """Left alone, glibc returns each layer's activations to the system, and pages them in anew."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
