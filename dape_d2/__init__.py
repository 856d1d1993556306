"""DAPE detectors for Detectron2. `add_dape_config` registers the models and backbones."""

import logging
from typing import TYPE_CHECKING

from .utils.errors import DapeError
from .utils.lazy import lazy_members

if TYPE_CHECKING:
    from .config import add_dape_config, load_config
    from .modeling import DAPE
    from .weights import load_model_config

__version__ = "0.6.0"
__all__ = ["DAPE", "DapeError", "add_dape_config", "load_config", "load_model_config"]
__getattr__ = lazy_members(
    __name__,
    {
        ".config": ["add_dape_config", "load_config"],
        ".modeling": ["DAPE"],
        ".weights": ["load_model_config"],
    },
)

# iopath logs a harmless traceback when Detectron2 first opens a file.
logging.getLogger("iopath.common.file_io").addFilter(lambda r: "telemetry" not in r.getMessage())
