"""`dape predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .arguments import ModelFolder, OwnMethod, Tiles
from .console import command


def predict(
    model: ModelFolder,
    inputs: Annotated[list[Path], Argument(help="Images, videos, or folders of them.")],
    out: Annotated[Path, Option(help="A folder for predictions.json and the pictures.")],
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="The lowest score shown; by default the model's.")
    ] = None,
    tiles: Tiles = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
    method: OwnMethod = None,
) -> None:
    """Detect objects in images and videos. After a break, the same command goes on."""
    with command():
        from dape_d2.evaluation.predictions import PREDICTIONS_FILE
        from dape_d2.predict.media import Annotator
        from dape_d2.predict.outputs import plan_outputs
        from dape_d2.predict.predictor import Predictor
        from fewshot import load_model_config

        plan = plan_outputs(inputs, out)
        predictor = Predictor(load_model_config(model, method=method))
        annotator = Annotator(predictor, predictor.threshold(threshold), tiles)
        images, detections, failed = annotator.run(plan, overwrite)
        print(f"{detections} detections in {images} images: {out / PREDICTIONS_FILE}")
        if failed:
            files = len(plan.pictures)
            sys.exit(f"Error: {len(failed)} of {files} files failed; the others are done.")
