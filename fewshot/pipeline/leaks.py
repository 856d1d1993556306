"""Base weights must never have been trained on a novel class."""

import re
from collections.abc import Sequence
from pathlib import Path

from dape_d2.utils.errors import DapeError
from dape_d2.weights import read_weights

# VOC's names for the classes that COCO spells otherwise.
SYNONYMS = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"}


def refuse_leaked_classes(source: Path, novel: Sequence[str], num_splits: int) -> None:
    weights = read_weights(source)
    if not weights.classes and num_splits > 1:
        raise DapeError(
            f"{source} does not name its classes, and one split's base classes are another's "
            "novel ones. Run only the split that it was trained for."
        )
    known = {_plain(name) for name in (*weights.classes, *weights.trained_on)}
    if seen := [name for name in novel if _plain(name) in known]:
        raise DapeError(f"{source} was trained on the novel classes {seen}.")


def _plain(name: str) -> str:
    letters = re.sub(r"[\s_-]", "", name.casefold())
    return SYNONYMS.get(letters, letters)
