"""Names of files and folders that every system, and every reader of data sets, tells apart."""

import re
from collections import Counter

from ...data.formats.locate import fold
from ...data.images import IMAGE_SUFFIXES

# Leaves room for numbers and a suffix in the 255 bytes of a name.
MAX_BYTES = 200
# What a system forbids in a name, what would hide it, and what lists of names lose at its ends.
FORBIDDEN = re.compile(r'[<>:"/\\|?*]|^[. #]|[. ]$')
# Windows' devices, and endings that would be taken for a page's, a frame's or an image's.
SUFFIXES = "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES)
RESERVED = re.compile(rf"(?i)con|prn|aux|nul|(com|lpt)\d|.*\.((page|frame)\d+|{SUFFIXES})")


class Names:
    """Gives out each name once, whatever its case: x, then x-2."""

    def __init__(self) -> None:
        self._taken = Counter[str]()

    def take(self, text: str) -> str:
        plain = "".join(character if character.isprintable() else "_" for character in text)
        plain = FORBIDDEN.sub("_", plain.encode()[:MAX_BYTES].decode(errors="ignore"))
        name = plain = f"{plain}_" if not plain or RESERVED.fullmatch(plain) else plain
        while fold(name) in self._taken:
            self._taken[fold(plain)] += 1
            name = f"{plain}-{self._taken[fold(plain)]}"
        self._taken[fold(name)] = 1
        return name
