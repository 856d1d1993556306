"""`dape adapt`, `dape suggest`, `dape pretrain` and `dape export`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from .arguments import Device, ModelFolder, Overrides, on_device
from .console import command
from .data_commands import Data, Images

Effort = Annotated[
    Literal["none", "normal", "high"] | None,
    Option(help="none takes no training step; high takes minutes. By default normal."),
]

logger = logging.getLogger("fewshot")


def adapt(
    data: Data,
    out: Annotated[Path, Option(help="The model folder to create.")],
    overrides: Overrides = None,
    shots: Annotated[
        int | None, Option(min=1, help="Learn from at most this many boxes a class.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    base: Annotated[
        Path | None, Option(help="A model to go on from. It keeps its classes.")
    ] = None,
    effort: Effort = None,
    complete: Annotated[
        bool, Option("--complete", help="Every object is labelled, so all else is background.")
    ] = False,
    val: Annotated[
        Path | None,
        Option(help="Fully labelled data for the threshold and report. By default DATA's val."),
    ] = None,
    val_images: Annotated[Path | None, Option(help="As --images, for --val.")] = None,
    images: Images = None,
    part: Annotated[str | None, Option(help="By default train, or else trainval.")] = None,
) -> None:
    """Train a detector of your own classes."""
    with command():
        import fewshot

        fewshot.adapt(
            data,
            shots,
            seed=seed,
            effort=effort,
            images=images,
            part=part,
            complete=complete,
            val=val,
            val_images=val_images,
            base=base,
            overrides=overrides or [],
            out=out,
        )
        logger.info("Saved %s. Try it with: dape predict %s IMAGE... --out DIR", out, out)


def suggest(
    model: ModelFolder,
    inputs: Annotated[list[Path], Argument(help="Images, videos, or folders of them.")],
    out: Annotated[Path, Option(help="A new folder for the chosen images and their boxes.")],
    count: Annotated[int, Option(min=1, help="How many images to choose.")] = 10,
    device: Device = None,
) -> None:
    """Choose the images most worth labelling next, with the model's boxes to correct."""
    with command():
        import fewshot

        predictor = fewshot.load(model, on_device(device))
        for entry in predictor.suggest(inputs, count, out):
            place = "".join(f", {key} {entry[key]}" for key in ("page", "frame") if key in entry)
            print(f"{entry['file']}{place}: {len(entry['detections'])} boxes")
        logger.info("Correct %s, and then give it to dape adapt --complete.", out / "coco.json")


def pretrain(
    data: Annotated[
        list[Path],
        Option(help="Labelled data. Repeatable; the first gives the classes."),
    ],
    out: Annotated[Path, Option(help="The run's folder. A run there is resumed.")],
    overrides: Overrides = None,
) -> None:
    """Train a general model, for `adapt` to start from."""
    with command():
        from fewshot.general.training import pretrain

        model = pretrain(data, out, overrides or [])
        logger.info("Saved %s. Give it to dape adapt as MODEL.WEIGHTS.", model)


def export(
    model: ModelFolder,
    out: Annotated[Path, Option(help="The .onnx file to create.")],
    int8: Annotated[bool, Option("--int8", help="Put the backbone in 8-bit integers.")] = False,
    batch: Annotated[bool, Option("--batch", help="Take any number of equal images.")] = False,
) -> None:
    """Write a model, backbone and classes included, as one ONNX file."""
    with command():
        from fewshot.export.file import export_onnx

        export_onnx(model, out, int8, batch)
        logger.info("Wrote %s", out)
