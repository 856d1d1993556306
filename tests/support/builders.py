"""Small configs, inputs and data sets for the tests."""

import json
from pathlib import Path

import torch
from detectron2.modeling import build_model
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage
from PIL import Image

from dape_d2.config import with_classes
from dape_d2.evaluation import voc07_average_precision
from fewshot.config import load_config
from fewshot.pipeline.stage import with_ancestors
from fewshot.protocol.benchmark import Benchmark, Part, hold_out

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FP32 = ["MODEL.DEVICE", DEVICE, "MODEL.PRECISION", "fp32"]
# For tests of exact repeats and against float64 references, which only a CPU promises.
CPU_FP32 = ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32"]
SHORT = ["SOLVER.MAX_ITER", "3", "ADAPT.MIN_ITER", "2", "ADAPT.EPOCHS", "0"]
BRIEF = [*CPU_FP32, *SHORT]
# The lite preset on a small random ViT.
SMALL_VIT = [
    *("MODEL.TIMM.NAME", "test_vit", "MODEL.TIMM.PRETRAINED", "False"),
    *("INPUT.MIN_SIZE_TRAIN", "[96]", "INPUT.MIN_SIZE_TEST", "96"),
    *("MODEL.DAPE.HIDDEN_DIM", "32", "MODEL.DAPE.NUM_HEADS", "1", "MODEL.DAPE.NUM_QUERIES", "10"),
]
SMALL_MAPS = [*SMALL_VIT, "CLASS_MAPS.CLUSTERS", "16", "CLASS_MAPS.STEM_DIM", "8"]
BRIEF_ADAPT = [*CPU_FP32, "ADAPT.MAX_ITER", "2", "ADAPT.MOSAIC_MEGAPIXELS", "0.03"]


def config(*overrides, name="tiny.yaml", classes=("a", "b", "c")):
    return with_classes(load_config(name, [*CPU_FP32, *map(str, overrides)]), classes)


def randomise(module):
    """Perturb every parameter, so that no zero-initialised layer hides a path."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module


def random_model(cfg):
    return randomise(build_model(cfg)).eval()


def random_boxes(*shape, dtype=torch.float64):
    """Normalised cxcywh boxes inside the image."""
    centres = 0.25 + 0.5 * torch.rand(*shape, 2, dtype=dtype)
    return torch.cat([centres, 0.05 + 0.4 * torch.rand(*shape, 2, dtype=dtype)], dim=-1)


def image_input(height, width, num_objects=2):
    centres, sides = random_boxes(num_objects, dtype=torch.float32).chunk(2, dim=-1)
    corners = torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)
    instances = Instances(
        (height, width),
        gt_boxes=Boxes(corners * torch.tensor([width, height] * 2)),
        gt_classes=torch.randint(3, (num_objects,)),
    )
    instances.gt_masks = BitMasks(torch.zeros(num_objects, height, width))
    for mask, (x0, y0, x1, y1) in zip(instances.gt_masks.tensor, instances.gt_boxes.tensor.long()):
        mask[y0:y1, x0:x1] = True
    image = torch.randint(256, (3, height, width), dtype=torch.uint8)
    return {"image": image, "instances": instances}


def check_trains_and_predicts(model, batch):
    with EventStorage():
        losses = model.train()(batch)
    assert all(loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    for name, parameter in model.named_parameters():
        # DistributedDataParallel needs a gradient for every trainable parameter.
        assert not parameter.requires_grad or parameter.grad is not None, name
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    with torch.no_grad():
        outputs = model.eval()(batch)
    for image, output in zip(batch, outputs, strict=True):
        instances = output["instances"]
        assert instances.image_size == image["image"].shape[1:]
        assert instances.pred_boxes.inside_box(instances.image_size, 1).all()
        assert (instances.scores.diff() <= 0).all()


def benchmark_of(train, test=None, novel=(), root=Path("/data"), **options):
    return Benchmark(
        name="shapes",
        root=root,
        train_part=Part(lambda: train),
        test_part=Part(lambda: test),
        splits={1: hold_out(train.classes, novel)},
        metric=voc07_average_precision,
        **options,
    )


def changed_stages(before, after):
    """Of one run's base, shots, adaptation and test stages, the first letters of those to redo."""
    old, new = (with_ancestors(sweep.stages[:1]) for sweep in (before, after))
    return "".join(letter for letter, a, b in zip("bsat", old, new) if a.folder != b.folder)


def write_voc(folder, image_set, images, size=(64, 48)):
    """`images` maps ids to lists of (name, difficult, xmin, ymin, xmax, ymax)."""
    for part in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "ImageSets/Main" / f"{image_set}.txt").write_text("\n".join(images))
    for index, (image_id, objects) in enumerate(images.items()):
        body = "".join(
            f"<object><name>{name}</name><pose>Left</pose><truncated>0</truncated>"
            f"<difficult>{difficult}</difficult><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for name, difficult, x0, y0, x1, y1 in objects
        )
        header = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
        xml = f"<annotation>{header}{body}</annotation>"
        (folder / "Annotations" / f"{image_id}.xml").write_text(xml)
        Image.new("RGB", size, (index % 256, 90, 90)).save(
            folder / "JPEGImages" / f"{image_id}.jpg"
        )


def write_coco(file, images, names, folder=None):
    """`images` maps file names to their boxes' category ids; `names`, those ids to class names."""
    boxes = [(image, id_) for image, ids in enumerate(images.values()) for id_ in ids]
    content = {
        "images": [
            {"id": i, "file_name": n, "height": 48, "width": 64} for i, n in enumerate(images)
        ],
        "annotations": [
            {
                "id": index + 1,
                "image_id": image,
                "category_id": id_,
                "bbox": [index % 30, 5, 20, 20],
            }
            for index, (image, id_) in enumerate(boxes)
        ],
        "categories": [{"id": id_, "name": name} for id_, name in names.items()],
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
    for index, name in enumerate(images if folder else ()):
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (64, 48), (index % 256, 90, 90)).save(folder / name)
    return content
