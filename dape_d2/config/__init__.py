"""Config keys, their checks, and loading of config files."""

from .defaults import add_dape_config, dape_defaults, with_classes
from .loading import load_config, packaged_configs

__all__ = ["add_dape_config", "dape_defaults", "load_config", "packaged_configs", "with_classes"]
