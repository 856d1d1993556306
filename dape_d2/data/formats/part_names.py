"""The part of a data set that the name of a file or folder stands for."""

import re
from collections.abc import Iterable
from functools import lru_cache

TRAIN, TRAINVAL, VAL, TEST = "train", "trainval", "val", "test"
# Data without parts, and the images that no part of divided data claims.
WHOLE, UNASSIGNED = "all", "unassigned"
PART_WORDS = {
    "train": TRAIN, "training": TRAIN, "trainval": TRAINVAL, "val": VAL, "valid": VAL,
    "validation": VAL, "validate": VAL, "eval": VAL, "evaluation": VAL, "test": TEST,
    "testing": TEST, "tests": TEST, "holdout": TEST, "heldout": TEST,
}  # fmt: skip
# They say nothing of which images are meant.
FILLERS = (
    "annotations?|annots?|anns?|coco|data|dataset|files?|images?|imgs?|instances|jpeg|jpegimages"
    "|json|labels?|list|obj|set|split|xmls?"
)


def _words(name: str) -> list[str]:
    """`TestImages2017` and `testimages` both give only "test"."""
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    name = re.sub(r"\b(hold|held)[-_ ]out", r"\1out", name)
    words = re.findall(r"[^\W\d_]+", name)
    bare = (re.sub(f"^({'|'.join(PART_WORDS)})({FILLERS})$", r"\1", word) for word in words)
    return [word for word in bare if not re.fullmatch(FILLERS, word)]


@lru_cache(maxsize=4096)
def part_named(name: str) -> str | None:
    """The part that a name such as `instances_val2017` mentions, if it mentions only one."""
    words = _words(name)
    parts = {PART_WORDS[word] for word in words if word in PART_WORDS}
    if parts == {TRAIN, VAL}:
        return TRAINVAL
    if words == ["dev"]:
        return VAL
    return parts.pop() if len(parts) == 1 else None


@lru_cache(maxsize=4096)
def is_plain(name: str) -> bool:
    """Whether a name says nothing but its part, if any: `Test` and `labels`, not `test_tubes`."""
    return not re.search(r"(?<!\d)\d{1,3}(?!\d)", name) and all(
        word in PART_WORDS for word in _words(name)
    )


def part_of(steps: Iterable[str]) -> str | None:
    """The part of a path. Plain names count first, and of those what keeps it from training."""
    named = [(step, part) for step in steps if (part := part_named(step))]
    if plain := [part for step, part in named if is_plain(step)]:
        return max(plain, key=(TRAINVAL, TRAIN, VAL, TEST).index)
    return named[-1][1] if named else None


def conflict(one: str | None, other: str | None) -> bool:
    """Whether no image can be in both parts. Parts often number their images alike."""
    both = {one, other}
    return len(both) == 2 and None not in both and (TRAINVAL not in both or TEST in both)
