"""DAPE detectors for Detectron2. Importing the package registers its models and backbones."""

import logging

from .config import add_dape_config, load_config
from .errors import DapeError
from .modeling import DAPE
from .weights import load_model_config

__version__ = "0.5.0"
__all__ = ["DAPE", "DapeError", "add_dape_config", "load_config", "load_model_config"]

# iopath logs a harmless traceback when Detectron2 first opens a file.
logging.getLogger("iopath.common.file_io").addFilter(lambda r: "telemetry" not in r.getMessage())
