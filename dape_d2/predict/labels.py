"""The lettering of a picture: a label for each box that has room, and a legend for the rest."""

import colorsys
import functools
from collections import Counter
from collections.abc import Sequence

from PIL import Image, ImageDraw

from ..utils.fonts import DEFAULT_FONT, font_for, load_font
from .layout import Box, Layout, Pair

# The legend's largest share of the picture's width and height.
LEGEND_SHARE = 0.4
LEGEND_GROUND = (32, 32, 32)
# Saturation and value for each five classes: more hues than that look too alike in a legend.
SHADES = ((0.6, 1.0), (0.3, 1.0), (0.6, 0.75))


def colour(label: int) -> tuple[int, ...]:
    """The RGB of a class number."""
    # Steps of the golden ratio keep any number of hues apart; all are light enough for black text.
    rgb = colorsys.hsv_to_rgb(label * 0.618 % 1, *SHADES[label // 5 % len(SHADES)])
    return tuple(round(255 * value) for value in rgb)


def draw_labels(
    picture: Image.Image,
    boxes: Sequence[Box],
    labels: Sequence[int],
    scores: Sequence[float],
    classes: Sequence[str],
    size: int,
) -> None:
    """Name boxes in letters of `size` pixels. Earlier boxes have the first choice of a place."""
    layout = Layout(picture.size, boxes, cell=max(1, size // 5))
    names = {label: _name(classes[label], label, size) for label in dict.fromkeys(labels)}
    placed = []
    for box, label, score in zip(boxes, labels, scores):
        name, percent = names[label], _lettering(f"{score:.0%}", DEFAULT_FONT, size)
        extent = (name.width + percent.width, max(name.height, percent.height))
        if place := layout.beside(box, extent):
            tag = Image.new("RGB", extent, colour(label))
            tag.paste(0, (0, 0), name)
            tag.paste(0, (name.width, 0), percent)
            placed.append((tag, place))
    if len(placed) < len(boxes) and (legend := _legend(names, Counter(labels), picture.size, size)):
        corner = layout.at_edge(legend.size)
        placed = [item for item in placed if not _overlap(*item, legend, corner)]
        placed.append((legend, corner))
    for tag, place in placed:
        picture.paste(tag, place)


def _legend(
    names: dict[int, Image.Image], counts: Counter[int], room: Pair, size: int
) -> Image.Image | None:
    """A row for each of the commonest classes, and one for all others. None if no row fits."""
    step, pad = max(name.height for name in names.values()), size // 4
    width, height = (int(LEGEND_SHARE * side) for side in room)
    if (fit := height // step) < 1 or width < 4 * size:
        return None
    common = counts.most_common(fit if len(counts) <= fit else max(1, fit - 1))
    rows = [(colour(label), count, names[label]) for label, count in common]
    if len(rows) < min(fit, len(counts)):
        rest = counts.total() - sum(count for _, count in common)
        rows.append((LEGEND_GROUND, rest, _lettering("others", DEFAULT_FONT, size)))
    numbers = [_lettering(str(count), DEFAULT_FONT, size) for _, count, _ in rows]
    indent = step + max(number.width for number in numbers)
    width = min(width, indent + max(name.width for *_, name in rows))
    legend = Image.new("RGB", (width, len(rows) * step), LEGEND_GROUND)
    for top, (fill, _, name), number in zip(range(0, legend.height, step), rows, numbers):
        legend.paste(fill, (pad, top + pad, step - pad, top + step - pad))
        legend.paste("white", (indent - number.width, top), number)
        legend.paste("white", (indent, top), name)
    return legend


def _name(name: str, label: int, size: int) -> Image.Image:
    file = font_for(name := " ".join(name.split()))
    return _lettering(name if file else f"class {label + 1}", file or DEFAULT_FONT, size)


@functools.lru_cache(1024)
def _lettering(text: str, file: str, size: int) -> Image.Image:
    """A text's opacity. Rendering is slow, and names and percentages recur."""
    font = load_font(file, size)
    pad = round(size / 6)
    mask = Image.new("L", (round(font.getlength(text)) + 2 * pad, sum(font.getmetrics())))
    ImageDraw.Draw(mask).text((pad, 0), text, fill=255, font=font)
    return mask


def _overlap(first: Image.Image, at: Pair, second: Image.Image, other: Pair) -> bool:
    return all(-n < b - a < m for a, m, b, n in zip(at, first.size, other, second.size))
