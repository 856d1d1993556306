"""`dape eval`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from .arguments import AsJson, OwnMethod, Tiles
from .console import command
from .data_commands import Data, Images

logger = logging.getLogger("fewshot")


def evaluate(
    data: Data,
    model: Annotated[Path | None, Option(help="A saved model folder.")] = None,
    predictions: Annotated[
        Path | None, Option(help="A predictions.json, or a list of COCO results.")
    ] = None,
    images: Images = None,
    part: Annotated[str | None, Option(help="By default test, or else val.")] = None,
    metric: Literal["coco", "voc07"] = "coco",
    tiles: Tiles = True,
    errors: Annotated[bool, Option("--errors", help="Also say where AP50 is lost.")] = False,
    with_training_images: Annotated[
        bool,
        Option("--with-training-images", help="Also score images that the model learned from."),
    ] = False,
    method: OwnMethod = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, or saved predictions, against annotations."""
    if (model is None) == (predictions is None):
        raise BadParameter("Give either --model or --predictions.")
    with command(models=model is not None):
        from dape_d2.data.formats import read_data
        from dape_d2.evaluation import METRICS
        from dape_d2.evaluation.errors import break_down
        from dape_d2.evaluation.predictions import read_predictions
        from dape_d2.evaluation.scoring import (
            check_classes,
            images_to_score,
            score,
            to_detections,
            training_images_in,
            with_images,
        )
        from dape_d2.utils.markdown import markdown_table

        dataset = read_data(data, images, part, purpose="test")
        if predictions:
            rows, known, seen = read_predictions(predictions, dataset)
            scored = images_to_score(dataset, () if with_training_images else seen or ())
            dataset, rows = with_images(dataset, scored, rows)
            check_classes(dataset, known)
        else:
            from dape_d2.predict.media import predict_dataset
            from dape_d2.predict.predictor import Predictor
            from fewshot import load_model_config

            predictor = Predictor(load_model_config(str(model), method=method))
            if (seen := training_images_in(dataset, predictor.model.training_images)) is None:
                logger.warning("%s does not know its training images. Are these others?", model)
            scored = images_to_score(dataset, () if with_training_images else seen or ())
            dataset, _ = with_images(dataset, scored)
            check_classes(dataset, predictor.classes)
            rows = predict_dataset(predictor, dataset, tiles)
        result = score(dataset, rows, METRICS[metric])
        trained = None if seen is None else len(seen.intersection(scored))
        result |= {"images": len(dataset.records), "training_images": trained}
        names = ("AP", "AP50", "AP75")
        cells = [
            [label, *("–" if scores[name] is None else f"{scores[name]:.1f}" for name in names)]
            for label, scores in (*result["per_class"].items(), ("mean", result))
        ]
        table = markdown_table(["class", *names], cells).rstrip()
        if errors:
            result["errors"] = break_down(dataset, to_detections(dataset, rows))
            table += f"\n\n{_error_table(result['errors'])}"
        if trained:
            table += f"\n\nNot a test score: the model learned from {trained} of these images."
        elif seen:
            table += f"\n\nWithout the {len(seen)} images that the model learned from."
        print(json.dumps(result, indent=1) if as_json else table)


def _error_table(sizes: dict[str, dict[str, Any]]) -> str:
    from dape_d2.evaluation.errors import KINDS
    from dape_d2.utils.markdown import markdown_table

    cells = [["AP50", *(f"{row['AP50']:.1f}" for row in sizes.values())]]
    for kind in KINDS:
        costs = (f"{row[kind]['lost']:.1f} ({row[kind]['count']})" for row in sizes.values())
        cells.append([kind.replace("_", " "), *costs])
    return markdown_table(["AP50 lost (errors)", *sizes], cells).rstrip()
