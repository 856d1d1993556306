"""Commands for a user's own images and annotations: `data check`, `predict` and `eval`."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from .arguments import AsJson, ModelFolder
from .console import command

Data = Annotated[
    Path, Argument(help="A COCO .json file, a VOC folder or list, or a YOLO folder or data.yaml.")
]
Images = Annotated[Path | None, Option(help="The images' folder, if it is not in a usual place.")]
Tiles = Annotated[bool, Option(help="Also search very large images tile by tile.")]
EXAMPLES_SHOWN = 5


def check(
    data: Data,
    images: Images = None,
    part: Annotated[str | None, Option(help="train, val or test; by default all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a data set holds and what is wrong with it."""
    with command(models=False):
        from dape_d2.data.check import check_data
        from dape_d2.markdown import markdown_table

        report = check_data(data, images, part)
        if as_json:
            print(json.dumps(report, indent=1))
            return
        parts = ", ".join(f"{name} {count}" for name, count in report["parts"].items())
        where = f" ({parts})" if len(report["parts"]) > 1 else ""
        print(f"{report['images']} images{where}, {report['instances']} objects\n")
        rows = [[name, str(count)] for name, count in report["classes"].items()]
        print(markdown_table(["class", "objects"], rows))
        for kind, count in Counter(problem["kind"] for problem in report["problems"]).items():
            print(f"{kind.replace('_', ' ')}: {count}")
            messages = [p["message"] for p in report["problems"] if p["kind"] == kind]
            if count > EXAMPLES_SHOWN:
                messages[EXAMPLES_SHOWN:] = ["--json lists the rest."]
            print(*(f"  {message}" for message in messages), sep="\n")
        if not report["problems"]:
            print("No problems.")


def predict(
    model: ModelFolder,
    inputs: Annotated[list[Path], Argument(help="Images, videos, or folders of them.")],
    out: Annotated[Path, Option(help="A folder for predictions.json and the pictures.")],
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="The lowest score shown; by default the model's.")
    ] = None,
    tiles: Tiles = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results.")] = False,
) -> None:
    """Detect objects in images and videos."""
    with command():
        from dape_d2.engine.media import Annotator
        from dape_d2.engine.outputs import plan_outputs
        from dape_d2.engine.predictor import Predictor
        from dape_d2.evaluation.predictions import PREDICTIONS_FILE
        from fewshot import load_model_config

        plan = plan_outputs(inputs, out, overwrite)
        predictor = Predictor(load_model_config(model))
        entries, failed = Annotator(predictor, predictor.threshold(threshold), tiles).run(plan, out)
        count = sum(len(entry["detections"]) for entry in entries)
        print(f"{count} detections in {len(entries)} images: {out / PREDICTIONS_FILE}")
        if failed:
            sys.exit(f"Error: {len(failed)} of {len(plan)} files failed; the others are done.")


def evaluate(
    data: Data,
    model: Annotated[Path | None, Option(help="A saved model folder.")] = None,
    predictions: Annotated[
        Path | None, Option(help="A predictions.json, or a list of COCO results.")
    ] = None,
    images: Images = None,
    part: Annotated[str, Option(help="Of data with several. Without a test part, val.")] = "test",
    metric: Literal["coco", "voc07"] = "coco",
    tiles: Tiles = True,
    as_json: AsJson = False,
) -> None:
    """Score a model, or saved predictions, against annotations."""
    if (model is None) == (predictions is None):
        raise BadParameter("Give either --model or --predictions.")
    with command(models=model is not None):
        from dape_d2.data.formats import read_data
        from dape_d2.evaluation import METRICS
        from dape_d2.evaluation.predictions import read_predictions
        from dape_d2.evaluation.scoring import check_classes, score
        from dape_d2.markdown import markdown_table

        dataset = read_data(data, images, part=part)
        if predictions:
            rows, known = read_predictions(predictions, dataset)
            check_classes(dataset, known)
        else:
            from dape_d2.engine.media import predict_dataset
            from dape_d2.engine.predictor import Predictor
            from fewshot import load_model_config

            predictor = Predictor(load_model_config(str(model)))
            check_classes(dataset, predictor.classes)
            rows = predict_dataset(predictor, dataset, tiles)
        result = score(dataset, rows, METRICS[metric])
        names = ("AP", "AP50", "AP75")
        cells = [
            [label, *("–" if scores[name] is None else f"{scores[name]:.1f}" for name in names)]
            for label, scores in (*result["per_class"].items(), ("mean", result))
        ]
        table = markdown_table(["class", *names], cells).rstrip()
        print(json.dumps(result, indent=1) if as_json else table)
