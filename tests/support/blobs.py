"""A detector whose answers are known: it finds the red, green and blue regions of an image."""

import cv2
import numpy as np
import torch
from builders import config
from detectron2.structures import Boxes, Instances

from dape_d2.predict.predictor import Predictor

COLOURS = ("red", "green", "blue")


class BlobDetector(torch.nn.Module):
    """A region's score is its brightness. Like a real model, it misses what is tiny."""

    class_names = COLOURS
    training_images = frozenset()

    def __init__(self, masks):
        super().__init__()
        self.masks = masks

    def forward(self, inputs):
        (x,) = inputs
        size, found = (x["height"], x["width"]), []
        scale = np.tile(np.divide(size, x["image"].shape[1:])[::-1], 2)
        for label, channel in enumerate(x["image"].numpy()):
            count, regions, stats, _ = cv2.connectedComponentsWithStats(np.uint8(channel > 60))
            for index, (left, top, width, height, _) in zip(range(1, count), stats[1:]):
                if min(width, height) > 3:
                    box = np.array([left, top, left + width, top + height]) * scale
                    mask = regions == index
                    found.append((np.median(channel[mask]) / 255, label, box.tolist(), mask))
        scores, labels, boxes, masks = [*zip(*sorted(found, key=lambda f: -f[0]))] or [()] * 4
        instances = Instances(
            size,
            pred_boxes=Boxes(torch.tensor(boxes).view(-1, 4)),
            scores=torch.tensor(scores),
            pred_classes=torch.tensor(labels, dtype=torch.int64),
        )
        if self.masks:
            resized = [cv2.resize(np.uint8(mask), size[::-1]) for mask in masks]
            instances.pred_masks = torch.tensor(np.array(resized, bool)).view(-1, *size)
        return [{"instances": instances}]


def blob_predictor(*overrides, masks=False):
    sizes = ("INPUT.MIN_SIZE_TEST", 100, "INPUT.MAX_SIZE_TEST", 200, "TEST.TILE_SIZE", 100)
    cfg = config(*sizes, "INPUT.FORMAT", "RGB", *overrides, classes=COLOURS)
    cfg.MODEL.MASK_ON = masks
    return Predictor(cfg, BlobDetector(masks))


def paint(objects, height=100, width=160):
    """`objects` are (colour, brightness, (x0, y0, x1, y1))."""
    image = np.zeros((height, width, 3), np.uint8)
    for colour, brightness, (x0, y0, x1, y1) in objects:
        image[y0:y1, x0:x1, COLOURS.index(colour)] = brightness
    return image
