"""Markdown that reads well in a terminal too."""

import re
from collections.abc import Sequence

# An underscore within a word is never emphasis, and a bracket needs a target to be a link.
SPECIAL = re.compile(r"[\\`*|<$~]|&(?=#?\w+;)|\](?=[(:])|(?<![^\W_])_|_(?![^\W_])")


def escape_markdown(text: str) -> str:
    """The text on one line, where nothing in it is markup."""
    return SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    header, *rows = [[escape_markdown(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
