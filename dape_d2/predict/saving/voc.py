"""A data set in PASCAL VOC's layout."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from ...data.dataset import Record
from ...utils.files import atomic_path, write_text
from ...utils.text import xml_text
from .polygons import corners
from .samples import Add, Sample

# It tells our reader that pixels count from 1.
DATABASE = "DAPE's detections as PASCAL VOC"

logger = logging.getLogger(__name__)


@contextmanager
def voc_writer(classes: Sequence[Record], folder: Path) -> Iterator[Add]:
    for name in (c["name"] for c in classes if xml_text(c["name"]) != c["name"]):
        logger.warning("XML cannot hold the name %r, so VOC has it with escapes.", name)

    def add(sample: Sample) -> None:
        root, entry = ElementTree.Element("annotation"), sample.entry
        _fill(
            root,
            folder="JPEGImages",
            filename=sample.copy_to(folder / "JPEGImages"),
            source={"database": DATABASE},
            size={"width": entry["width"], "height": entry["height"], "depth": 3},
            segmented=0,
        )
        for detection in entry["detections"]:
            x0, y0, x1, y1 = corners(detection)
            # A box narrower than a pixel would end before it starts.
            x0, y0 = min(round(x0 + 1, 2), x1), min(round(y0 + 1, 2), y1)
            _fill(
                ElementTree.SubElement(root, "object"),
                name=xml_text(detection["name"]),
                pose="Unspecified",
                truncated=0,
                difficult=0,
                score=detection["score"],
                bndbox={"xmin": x0, "ymin": y0, "xmax": x1, "ymax": y1},
            )
        ElementTree.indent(root)
        text = ElementTree.tostring(root, "unicode")
        write_text(folder / "Annotations" / f"{sample.stem}.xml", f"{text}\n")
        stems.write(f"{sample.stem}\n")

    # CVAT's name for the list of data without parts.
    with (
        atomic_path(folder / "ImageSets" / "Main" / "default.txt") as temporary,
        temporary.open("w", encoding="utf-8") as stems,
    ):
        yield add


def _fill(parent: ElementTree.Element, **children: object) -> None:
    for tag, value in children.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _fill(child, **value)
        else:
            child.text = str(value)
