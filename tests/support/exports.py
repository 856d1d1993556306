"""Small data sets as labelling tools write them. A box is (class, x0, y0, x1, y1)."""

import json
import zlib
from pathlib import PurePosixPath

from PIL import Image

from dape_d2.data.dataset import xyxy

IMAGE = object()
WIDTH, HEIGHT = 64, 48
CLASSES = ("bolt", "nut")
NUT = ("nut", 16, 12, 48, 24)


def write(folder, files, **options):
    """`files` maps paths to text, to JSON content or to IMAGE. No two images are alike."""
    for name, content in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if content is IMAGE:
            colour = tuple(zlib.crc32(name.encode()).to_bytes(4)[:3])
            Image.new("RGB", (WIDTH, HEIGHT), colour).save(file)
        else:
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            file.write_text(text, **{"encoding": "utf-8"} | options)
    return folder


def boxes(dataset):
    """Each record's, rounded."""
    return [
        [
            (dataset.classes[a["category_id"]], *(round(value, 2) for value in xyxy(a)))
            for a in record["annotations"]
        ]
        for record in dataset.records
    ]


def voc(objects=(NUT,), head="", first=1, inner=""):
    body = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0 + first}</xmin><ymin>{y0 + first}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>{inner}</object>"
        for name, x0, y0, x1, y1 in objects
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>{head}{size}{body}</annotation>"


def yolo(objects=(NUT,)):
    return "".join(
        f"{CLASSES.index(name)} {(x0 + x1) / 2 / WIDTH} {(y0 + y1) / 2 / HEIGHT} "
        f"{(x1 - x0) / WIDTH} {(y1 - y0) / HEIGHT}\n"
        for name, x0, y0, x1, y1 in objects
    )


def labelme(objects=(NUT,), image="a.jpg", shapes=()):
    rectangles = [
        {"label": name, "points": [[x1, y0], [x0, y1]], "shape_type": "rectangle"}
        for name, x0, y0, x1, y1 in objects
    ]
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    return {"shapes": [*rectangles, *shapes], "imagePath": image, "imageData": None} | size


# In these, `images` maps file names to boxes.
def coco(images):
    objects = [(image, box) for image, own in enumerate(images.values(), 1) for box in own]
    return {
        "images": [
            {"id": id_, "file_name": name, "width": WIDTH, "height": HEIGHT}
            for id_, name in enumerate(images, 1)
        ],
        "annotations": [
            {
                "image_id": image,
                "category_id": CLASSES.index(name) + 1,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
            }
            for image, (name, x0, y0, x1, y1) in objects
        ],
        "categories": [{"id": id_, "name": name} for id_, name in enumerate(CLASSES, 1)],
    }


def cvat(images, subsets=None, inner=""):
    body = ""
    for file, objects in images.items():
        subset = f' subset="{subsets[file]}"' if subsets else ""
        body += f'<image name="{file}" width="{WIDTH}" height="{HEIGHT}"{subset}>{inner}'
        for name, x0, y0, x1, y1 in objects:
            body += f'<box label="{name}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>'
        body += "</image>"
    return f"<annotations><version>1.1</version>{body}</annotations>"


def region(**value):
    return {"original_width": WIDTH, "original_height": HEIGHT, "value": value}


def label_studio(images):
    def result(name, x0, y0, x1, y1):
        x, y = 100 / WIDTH, 100 / HEIGHT
        sides = {"width": (x1 - x0) * x, "height": (y1 - y0) * y}
        return region(x=x0 * x, y=y0 * y, rotation=0, rectanglelabels=[name], **sides)

    return [
        {
            "id": id_,
            "data": {"image": f"/data/local-files/?d={PurePosixPath('mine', file)}"},
            "annotations": [{"result": [result(*box) for box in objects]}],
        }
        for id_, (file, objects) in enumerate(images.items())
    ]


def tensorflow_csv(images):
    rows = [
        ",".join(map(str, [file, WIDTH, HEIGHT, *box]))
        for file, objects in images.items()
        for box in objects or [[""] * 5]
    ]
    return "\n".join(["filename,width,height,class,xmin,ymin,xmax,ymax", *rows, ""])


def retinanet_csv(images):
    return "".join(
        ",".join(map(str, [file, *box[1:], box[0]])) + "\n"
        for file, objects in images.items()
        for box in objects or [[""] * 5]
    )
