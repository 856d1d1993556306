"""Configs that earlier releases wrote or read. Each architecture lists what it has renamed."""

from typing import Any

from .checks import detectors
from .keys import flatten, pop, put


def migrate_config(settings: dict[str, Any]) -> None:
    """Give the keys and architectures in a file's content their present names."""
    for model in detectors().values():
        for key, value in flatten(settings).items():
            if key in model.renamed:
                put(settings, model.renamed[key], pop(settings, key))
            elif key.endswith("META_ARCHITECTURE") and str(value) in model.renamed:
                put(settings, key, model.renamed[value])
                for missing in model.former_defaults.keys() - flatten(settings):
                    put(settings, missing, model.former_defaults[missing])
