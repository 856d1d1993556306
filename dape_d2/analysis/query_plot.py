"""Where content queries are sampled, against where objects are (the paper's Figures 6 to 8)."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation import inference_context
from matplotlib.figure import Figure

from ..data.dataset import Record
from ..data.mapper import Mapper, ground_truth, read_image
from ..modeling import DAPE, MaskDAPE
from ..utils.errors import DapeError
from ..utils.files import write_figure
from ..utils.progress import track

OBJECTS, TOKENS, SHIFTED = "Object centres", "Without SQS", "With SQS"
COLOURS = {OBJECTS: "limegreen", TOKENS: "tab:blue", SHIFTED: "tab:red"}
# Few, since finer bins would alias with the grid of tokens.
BINS = np.linspace(0, 1, 13)

# Normalised (n, 2) points as (x, y), under each of the three names.
Points = dict[str, np.ndarray]


def query_positions(model: DAPE, image: Record, record: Record) -> Points:
    """One image's object centres, its selected tokens, and those tokens' refined box centres."""
    encoded = model.encode([image])
    (chosen,) = model.first_stage.select(encoded.classify(encoded.dense))
    centres = ground_truth(record).gt_boxes.get_centers().numpy()
    return {
        OBJECTS: centres / [record["width"], record["height"]],
        TOKENS: encoded.pyramid.centres[0, chosen].cpu().numpy(),
        SHIFTED: encoded.dense.boxes[0, chosen, :2].cpu().numpy(),
    }


def plot_queries(cfg: CfgNode, model: Any, records: list[Record], path: Path) -> dict[str, float]:
    """Draw the figure, and return the mean distances from an object to its nearest query."""
    if type(model) not in (DAPE, MaskDAPE):
        raise DapeError(f"{model.folder} is a {type(model).__name__}, not a DAPE or Mask-DAPE.")
    if not (records := [record for record in records if len(ground_truth(record))]):
        raise DapeError("None of the images shows one of the model's classes.")
    mapper = Mapper.from_config(cfg, is_train=False)
    with inference_context(model), torch.no_grad():
        images = [query_positions(model, mapper(r), r) for r in track(records, "Queries")]
    write_figure(path, _draw(images, read_image(records[0])))

    def distances(points: Points, name: str) -> np.ndarray:
        return np.linalg.norm(points[OBJECTS][:, None] - points[name], axis=-1).min(1)

    return {
        name: float(np.concatenate([distances(points, name) for points in images]).mean())
        for name in (TOKENS, SHIFTED)
    }


def _draw(images: list[Points], first_image: np.ndarray) -> Figure:
    figure = Figure(figsize=(10, 6.4), layout="constrained")
    maps, (*marginals, example) = figure.subplots(2, 3)
    example.imshow(first_image, extent=(0, 1, 1, 0), aspect="auto")
    example.set(title="The first image", xticks=[], yticks=[])
    for heat_map, (name, colour) in zip(maps, COLOURS.items()):
        points = np.concatenate([image[name] for image in images])
        heat_map.hist2d(*points.T, bins=BINS)
        heat_map.set(title=name, ylim=(1, 0))
        for axes, values, label in zip(marginals, points.T, "xy"):
            axes.hist(values, BINS, density=True, histtype="step", color=colour, label=name)
            axes.set(xlabel=label, ylabel="Density")
        size, order = (70, 1) if name == OBJECTS else (9, 2)
        example.scatter(*images[0][name].T, size, colour, zorder=order)
    marginals[0].legend(fontsize="small", loc="lower center")
    return figure
