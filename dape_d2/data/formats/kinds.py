"""What a file in a data folder is, by its name and a look into it."""

import os
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path

from ..dataset import MAX_ANNOTATION_BYTES
from ..images import IMAGE_SUFFIXES
from .part_names import PART_WORDS, part_named
from .table import has_boxes


class Kind(StrEnum):
    # Annotation formats. Of two that describe the same images, the first is read.
    VOC = "VOC"
    COCO = "COCO"
    YOLO = "YOLO"
    LABELME = "LabelMe"
    LABEL_STUDIO = "Label Studio"
    CVAT = "CVAT"
    CSV = "CSV"

    IMAGE = "image"
    LIST = "image list"
    NAMES = "class names"
    YAML = "YOLO YAML"
    IRRELEVANT = "irrelevant"
    OTHER = "other"


FORMATS = tuple(Kind)[: tuple(Kind).index(Kind.IMAGE)]
ONE_IMAGE_A_FILE = (Kind.VOC, Kind.YOLO, Kind.LABELME)
# Their readers say best what is wrong with a file that cannot be recognised.
BY_SUFFIX = {".json": Kind.COCO, ".xml": Kind.VOC, ".yaml": Kind.YAML, ".yml": Kind.YAML}
HEAD_BYTES = 4096
IRRELEVANT = re.compile(
    r"\..*|~\$.*|(readme|licen[cs]e|copying|citation|changelog|requirements)([-_. ].*)?"
    r"|thumbs\.db|notes\.json|label_?map\.txt|dataset[-_]meta(data)?\.json|makefile|dockerfile"
    r"|.*(~|\.(aux\.xml|bak|bat|bib|cache|cfg|data|docx|html|ini|ipynb|jgw|log|md|onnx|pb|pbtxt|pdf"
    r"|pgw|prj|pt|pth|py|pyc|rst|safetensors|sh|tfw|toml|weights|xmp))"
)
# VOC and LabelMe keep masks and drawings in these, under the names of their images.
DERIVED = re.compile(r"segmentation(class|object)\w*|(annotations)?visualization")
NAMES = re.compile(
    r".*\.(names|labels)"
    r"|_?((predefined_|obj_?)?(classes|names)|labels?|(class|label)[-_]?(names|list)|obj)\.txt"
    r"|(classes|class[-_]?(names|ids|map(ping)?))\.csv"
)
# Formats that are known and not read, by their suffix and a mark in their first bytes.
FOREIGN = (
    (r"\.(tf)?records?", "", "a TFRecord file"),
    (r"\.zip", "", "a zip, which is read only if you name it"),
    (r"\.(7z|gz|rar|tar|tgz|xz)", "", "an archive. Unpack it"),
    (r"\.(ods|xlsx?)", "", "a spreadsheet. Save it as CSV"),
    (r"\.json", '"coordinates"', "CreateML or GeoJSON"),
    (r"\.json", '"regions"|"_via_', "a VIA or VoTT project"),
    (r"\.json", '"classTitle"|"geometryType"', "Supervisely's JSON"),
    (r"\.json", '"items"|"label_id"', "Datumaro's JSON"),
    (r"\.json", '"score"|"detections"', "a file of detections"),
    (r"\.xml", "<imagesize|LabelMe", "the XML of MIT's LabelMe web tool"),
    (r"\.[ct]sv", "annotation_id", "Label Studio's CSV. Export its JSON"),
    (r"\.[ct]sv", "", "a table without the columns filename, class, xmin, ymin, xmax and ymax"),
)
PARTS = "|".join(PART_WORDS)
PART_CELL = re.compile(rf'(?im)(^|[,;\t])"? ?({PARTS}) ?"?([,;\t]|\r?$)')
NUMBER = r"[-+]?\.?\d[-+.,\deE]*"


def kind_by_name(name: str, folder: str) -> Kind | None:
    """None if only the content tells. `folder` is the name of the one that holds the file."""
    name = name.lower()
    if DERIVED.fullmatch(folder.lower()) or name.startswith("."):
        return Kind.IRRELEVANT
    if os.path.splitext(name)[1] in IMAGE_SUFFIXES:
        return Kind.IMAGE
    return None


def kind_by_content(file: str, is_image: Callable[[str], bool]) -> Kind:
    """`is_image` tells whether the data has an image of some name."""
    name = os.path.basename(file).lower()
    suffix = os.path.splitext(name)[1]
    kind = Kind.OTHER
    if suffix == ".xml":
        kind = _xml(_head(file))
    elif suffix == ".json":
        kind = _json(file)
    elif suffix in (".csv", ".tsv"):
        kind = _table(name, _head(file))
    elif suffix in (".yaml", ".yml"):
        kind = _yaml(_head(file, 2**20))
    elif suffix in (".txt", ".lst", ".list"):
        kind = _text(file, is_image)
    unknown = kind in (Kind.OTHER, Kind.IRRELEVANT)
    if unknown and suffix in BY_SUFFIX and os.path.getsize(file) > MAX_ANNOTATION_BYTES:
        return BY_SUFFIX[suffix]
    if kind is Kind.OTHER and NAMES.fullmatch(name):
        return Kind.NAMES
    # Only now: license_plate_1.xml is no licence.
    return Kind.IRRELEVANT if kind is Kind.OTHER and IRRELEVANT.fullmatch(name) else kind


def describe(file: str) -> str | None:
    """What a file that DAPE cannot read is, if that is known."""
    suffix, head = os.path.splitext(file)[1].lower(), _head(file)
    known = (what for s, mark, what in FOREIGN if re.fullmatch(s, suffix) and re.search(mark, head))
    return next(known, None)


def names_an_image(line: str) -> bool:
    return os.path.splitext(line.strip())[1].lower() in IMAGE_SUFFIXES


def _head(file: str, size: int = HEAD_BYTES) -> str:
    """Enough to know a file by, whatever its encoding. Its reader is strict."""
    with open(file, "rb", buffering=0) as stream:
        return stream.read(size).replace(b"\0", b"").decode("ascii", errors="ignore")


def _xml(head: str) -> Kind:
    root = re.search(r"<(\w+)", re.sub(r"(?s)<!--.*?-->", "", head))
    match root and root[1].lower():
        case "annotation" if "<imagesize" not in head and "<sourceAnnotation>" not in head:
            return Kind.VOC
        case "annotations":
            return Kind.CVAT
        case "view":  # Label Studio's form
            return Kind.IRRELEVANT
    return Kind.OTHER


def _json(file: str) -> Kind:
    if os.path.getsize(file) > MAX_ANNOTATION_BYTES:
        return Kind.OTHER
    content = Path(file).read_bytes().replace(b"\0", b"")

    def has(*keys: str) -> bool:
        return any(f'"{key}"'.encode() in content for key in keys)

    if re.match(rb"[^\[{]*\[", content):
        if has("original_width", "result", "annotator"):
            return Kind.LABEL_STUDIO
        return Kind.LIST if _has_part_words(content) else Kind.OTHER
    if has("images") and (has("categories") or (has("annotations") and not has("caption"))):
        return Kind.COCO
    if has("shapes"):
        return Kind.LABELME
    if has("result") and has("data"):
        return Kind.LABEL_STUDIO
    return Kind.LIST if _has_part_words(content) else Kind.OTHER


def _has_part_words(content: bytes) -> bool:
    """Whether JSON has a list under a part's name, or both sides of training as values."""
    found = re.findall(rf'(?i)"({PARTS})"(\s*:\s*\[)?'.encode(), content)
    return any(opens for _, opens in found) or len(found) > len({*found}) > 1


def _table(name: str, head: str) -> Kind:
    if has_boxes(head):
        return Kind.CSV
    single = not re.search("[,;\t]", head) and part_named(name.rpartition(".")[0])
    is_list = single or (PART_CELL.search(head) and not NAMES.fullmatch(name))
    return Kind.LIST if is_list else Kind.OTHER


def _yaml(text: str) -> Kind:
    if re.search(r"(?m)(^|[{,])\s*[\"']?names[\"']?\s*:", text):
        return Kind.YAML
    if re.search(r"(?im)^train\s*:\s*[-\[]", text) and not re.search(r"(?m)^(nc|path):", text):
        return Kind.LIST
    # A model's YAML has `nc` too, and a run's has `val: true`.
    return Kind.YAML if re.search(r"(?im)^train\s*:[ \t]*[^\s{#]", text) else Kind.IRRELEVANT


def _text(file: str, is_image: Callable[[str], bool]) -> Kind:
    *folders, name = file.lower().split(os.sep)[-3:]
    if "imagesets" in folders:
        return Kind.IRRELEVANT if name.startswith("readme") else Kind.LIST
    lines = (line.strip() for line in _head(file).splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if re.fullmatch(rf"\d+(\.0*)?(\s+{NUMBER}){{4,}}", first):
        return Kind.YOLO
    if names_an_image(first):
        return Kind.LIST
    has_image = is_image(os.path.splitext(file)[0])
    if NAMES.fullmatch(name) or (IRRELEVANT.fullmatch(name) and not has_image):
        return Kind.OTHER
    if has_image:
        return Kind.YOLO
    words = first.split()
    if is_image(first) or (
        len(words) > 1 and words[-1].lower() in PART_WORDS and is_image(words[0])
    ):
        return Kind.LIST
    if first and (part_named(Path(file).stem) or folders[-1] in ("splits", "split", "lists")):
        return Kind.LIST
    if not first:
        return Kind.LIST if name.removesuffix(".txt") in PART_WORDS else Kind.YOLO
    return Kind.YOLO if "labels" in folders and first[0].isdigit() else Kind.OTHER
