"""`dape predict`."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from .arguments import Classes, Device, ModelFolder, OwnMethod, Tiles, on_device
from .console import command
from .sharing import Jobs, Model, NumGpus, OnSlurm, Sbatch

KEY = re.compile(r"[A-Z][A-Z0-9_]*(\.[A-Z][A-Z0-9_]*)*")


def predict(
    model: ModelFolder,
    words: Annotated[
        list[str],
        Argument(
            metavar="INPUT... [KEY VALUE]",
            help="Images, videos, or folders of them; then config overrides.",
        ),
    ],
    out: Annotated[Path, Option(help="A folder for predictions.json and the pictures.")],
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="The lowest score shown; by default the model's.")
    ] = None,
    save: Annotated[
        list[str] | None, Option(help="Also write any of coco,yolo,voc,csv,counts,crops.")
    ] = None,
    classes: Classes = None,
    masks: Annotated[bool, Option("--masks", help="Add a mask to each box, by SAM 2.")] = False,
    pictures: Annotated[bool, Option(help="Draw the detections on copies of the inputs.")] = True,
    tiles: Tiles = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
    device: Device = None,
    num_gpus: NumGpus = 1,
    slurm: OnSlurm = False,
    sbatch: Sbatch = None,
    method: OwnMethod = None,
) -> None:
    """Detect objects in images and videos. After a break, the same command goes on."""
    jobs = Jobs.parse(num_gpus, slurm, sbatch)
    with command():
        from dape_d2.evaluation.predictions import PREDICTIONS_FILE
        from dape_d2.predict.media import Annotator
        from dape_d2.predict.outputs import plan_outputs
        from dape_d2.predict.saving import output_names, parse_formats

        inputs, overrides = split_inputs(words)
        plan = plan_outputs(inputs, out, parse_formats(save or ()), pictures)
        wanted = Model(model, on_device(device, overrides), method, classes, masks, threshold)
        predictor, shares = jobs.share(wanted)
        annotator = Annotator(predictor, predictor.threshold(threshold), tiles)
        share = shares.annotate if shares else None
        images, detections, failed = annotator.run(plan, overwrite, share)
        print(f"{detections} detections in {images} images: {out / PREDICTIONS_FILE}")
        if plan.formats:
            print(f"Saved beside it: {', '.join(output_names(plan.formats))}")
        if failed:
            files = len(plan.pictures)
            sys.exit(f"Error: {len(failed)} of {files} files failed; the others are done.")


def split_inputs(words: list[str]) -> tuple[list[Path], list[str]]:
    """`INPUT... [KEY VALUE]...` -> inputs and overrides."""
    from dape_d2.predict.inputs import is_media

    def is_key(index: int) -> bool:
        """Not a missing IMG_1.JPG, nor a missing DCIM at the end."""
        if os.path.lexists(word := words[index]) or is_media(word):
            return False
        return bool(KEY.fullmatch(word)) and ("." in word or index + 1 < len(words))

    count = next(filter(is_key, range(len(words))), len(words))
    if not count:
        raise BadParameter(f"{words[0]} is no file or folder, and inputs come before KEY VALUE.")
    return [*map(Path, words[:count])], words[count:]
