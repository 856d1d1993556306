"""A COCO file and its images. `to_coco` would hold all of it in memory."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pycocotools import mask as mask_util

from ...data.dataset import Record
from ...utils.files import atomic_path
from .samples import Add, Sample


@contextmanager
def coco_writer(classes: Sequence[Record], path: Path, images: Path) -> Iterator[Add]:
    # Other tools take only numbers for ids.
    numbered = all(isinstance(c["id"], int) for c in classes)
    ids = {c["name"]: c["id"] if numbered else number for number, c in enumerate(classes, 1)}
    categories = [{"id": id_, "name": name, "supercategory": ""} for name, id_ in ids.items()]
    image_ids, annotation_ids = itertools.count(1), itertools.count(1)

    def add(sample: Sample) -> None:
        name, image_id = f"{images.name}/{sample.copy_to(images)}", next(image_ids)
        size = {side: sample.entry[side] for side in ("width", "height")}
        file.write(_line({"id": image_id, "file_name": name, **size}))
        for index, detection in enumerate(sample.entry["detections"]):
            box = detection["bbox"]
            annotation = {
                "id": next(annotation_ids),
                "image_id": image_id,
                "category_id": ids[detection["name"]],
                "bbox": box,
                "area": round(box[2] * box[3], 2),
                "iscrowd": 0,
                "score": detection["score"],
                "segmentation": [],  # CVAT and Label Studio expect the field
            }
            if sample.polygons:
                annotation["segmentation"] = [p.ravel().tolist() for p in sample.polygons[index]]
                area = int(mask_util.area(detection["segmentation"]))
                annotation["area"] = area or annotation["area"]
            annotations.write(_line(annotation))

    images.mkdir(parents=True)
    with (
        atomic_path(path) as temporary,
        temporary.open("w") as file,
        tempfile.TemporaryFile("w+", dir=path.parent) as annotations,
    ):
        file.write(f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n')
        file.write('"images": [\n')
        yield add
        file.write('],\n"annotations": [\n')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")


def _line(item: Record) -> str:
    return f"{',' * (item['id'] > 1)}{json.dumps(item)}\n"
