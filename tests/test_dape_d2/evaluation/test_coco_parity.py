import json

import numpy as np
import pytest
from pycocotools import mask as mask_util
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dape_d2.data.formats.coco import read_coco
from dape_d2.evaluation import Detections, coco_average_precision, summarise

IDS, SIDE = [3, 7, 8, 42], 200


def triangle(x, y, width, height):
    return [[x, y, x + width, y, x, y + height]]


def to_code(box):
    return mask_util.frPyObjects(triangle(*box), SIDE, SIDE)[0]


def scene(rng):
    """Shuffled image ids, crowds, all sizes, a class without objects, and detections that tie."""
    image_ids, truth, found = rng.permutation(40)[:15].tolist(), [], []
    for index in range(80):
        box = np.append(
            rng.integers(0, 40, 2), rng.choice([12, 32, 60, 150]) + rng.integers(0, 9, 2)
        )
        place = {
            "image_id": int(rng.choice(image_ids[1:])),
            "category_id": int(rng.choice(IDS[:3])),
        }
        shape = {
            "bbox": box.tolist(),
            "segmentation": triangle(*box.tolist()),
            "area": int(box[2] * box[3]) / 2,
        }
        truth.append({"id": index + 1, "iscrowd": int(rng.random() < 0.1)} | place | shape)
        # One object draws more detections than an image may have.
        for _ in range(rng.integers(4) if index else 120):
            wrong = {"category_id": int(rng.choice(IDS))} if rng.random() < 0.1 else {}
            guess = {
                "bbox": (box + rng.integers(-3, 4, 4)).tolist(),
                "score": rng.integers(1, 9) / 8,
            }
            found.append(place | wrong | guess)
    images = [{"id": i, "file_name": f"{i}.jpg", "height": SIDE, "width": SIDE} for i in image_ids]
    categories = [{"id": id_, "name": str(id_)} for id_ in IDS]
    return {"images": images, "annotations": truth, "categories": categories}, found


@pytest.mark.parametrize("kind", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(4))
def test_metrics_equal_pycocotools_for_all_classes_and_subsets(seed, kind, tmp_path):
    content, found = scene(np.random.default_rng(seed))
    (file := tmp_path / "truth.json").write_text(json.dumps(content))
    dataset, image_ids = read_coco(file, tmp_path), [image["id"] for image in content["images"]]
    boxes = np.array([item["bbox"] for item in found], dtype=float)
    detections = Detections(
        np.array([image_ids.index(item["image_id"]) for item in found]),
        np.array([IDS.index(item["category_id"]) for item in found]),
        np.array([item["score"] for item in found]),
        np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
    )
    masks = None
    if kind == "segm":
        masks = [to_code(item.pop("bbox")) for item in found]
        found = [item | {"segmentation": mask} for item, mask in zip(found, masks)]
    ours = coco_average_precision(dataset, detections, masks)

    for labels in ([0, 1, 2, 3], [0, 2], [1, 3]):
        truth = COCO(file)
        reference = COCOeval(truth, truth.loadRes([dict(item) for item in found]), kind)
        reference.params.catIds = [IDS[label] for label in labels]
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        assert reference.stats[:6].min() > 0
        assert [*summarise(ours[labels]).values()] == pytest.approx(
            100 * reference.stats[:6], abs=1e-6
        )
