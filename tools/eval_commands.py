"""`dape eval`."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from .arguments import AsJson, Classes, Device, Overrides, OwnMethod, Tiles, on_device
from .console import command
from .data_commands import Data, Images
from .sharing import Jobs, Model, NumGpus, OnSlurm, Sbatch

logger = logging.getLogger("fewshot")


def evaluate(
    data: Data,
    overrides: Overrides = None,
    model: Annotated[Path | None, Option(help="A saved model folder.")] = None,
    predictions: Annotated[
        Path | None, Option(help="A predictions.json, or a list of COCO results.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="A new folder for report.html and scores.json.")
    ] = None,
    pictures: Annotated[bool, Option(help="Show the worst mistakes in the report.")] = True,
    threshold: Annotated[
        float | None, Option(min=0, max=1, help="For the report; by default the model's.")
    ] = None,
    classes: Classes = None,
    images: Images = None,
    part: Annotated[str | None, Option(help="By default test, or else val.")] = None,
    metric: Literal["coco", "voc07"] = "coco",
    tiles: Tiles = True,
    errors: Annotated[bool, Option("--errors", help="Also say where AP50 is lost.")] = False,
    with_training_images: Annotated[
        bool,
        Option("--with-training-images", help="Also score images that the model learned from."),
    ] = False,
    device: Device = None,
    num_gpus: NumGpus = 1,
    slurm: OnSlurm = False,
    sbatch: Sbatch = None,
    method: OwnMethod = None,
    as_json: AsJson = False,
) -> None:
    """Score a model, or saved predictions, against annotations."""
    if (model is None) == (predictions is None):
        raise BadParameter("Give either --model or --predictions.")
    jobs = Jobs.parse(num_gpus, slurm, sbatch)
    if predictions and (overrides or device or jobs.elsewhere):
        raise BadParameter("--num-gpus, --slurm, --device and KEY VALUE need --model.")
    if threshold is not None and not out:
        raise BadParameter("AP counts every detection, so --threshold needs --out.")
    with command(models=model is not None):
        from dape_d2.data.dataset import choose_classes
        from dape_d2.data.formats import read_data
        from dape_d2.evaluation.errors import break_down
        from dape_d2.evaluation.report import report_on_file
        from dape_d2.evaluation.scoring import to_detections
        from dape_d2.utils.files import atomic_folder, require_new, write_json

        if out:
            require_new(out, folder=True)
        dataset = read_data(data, images, part, purpose="test")
        if classes:
            dataset = dataset.select(choose_classes(classes, dataset.classes))
        if predictions:
            report = report_on_file(predictions, dataset, threshold, metric, with_training_images)
        else:
            from dape_d2.predict import assessment

            assert model
            predictor, shares = jobs.share(Model(model, on_device(device, overrides), method))
            find = shares.find_all if shares else assessment.find_all
            report = assessment.evaluate(
                predictor, dataset, threshold, tiles, metric, with_training_images, find
            )
        result = report.scores if out else report.averages | {**report.facts}
        table = str(report) if out else _precision_table(report.averages, report.notes)
        if errors:
            result["errors"] = break_down(report.dataset, to_detections(dataset, report.rows))
            table += f"\n\n{_error_table(result['errors'])}"
        print(json.dumps(result, indent=1) if as_json else table)
        if out:
            with atomic_folder(out) as folder:
                write_json(folder / "scores.json", result)
                report.save(folder / "report.html", pictures)
            logger.info("Wrote %s", out / "report.html")


def _precision_table(averages: dict[str, Any], notes: Sequence[str]) -> str:
    from dape_d2.evaluation.report import percent
    from dape_d2.utils.markdown import markdown_table

    names = ("AP", "AP50", "AP75")
    cells = [
        [label, *(percent(scores[name]) for name in names)]
        for label, scores in (*averages["per_class"].items(), ("mean", averages))
    ]
    return "\n\n".join([markdown_table(["class", *names], cells).rstrip(), *notes])


def _error_table(sizes: dict[str, dict[str, Any]]) -> str:
    from dape_d2.evaluation.errors import KINDS
    from dape_d2.utils.markdown import markdown_table

    cells = [["AP50", *(f"{row['AP50']:.1f}" for row in sizes.values())]]
    for kind in KINDS:
        costs = (f"{row[kind]['lost']:.1f} ({row[kind]['count']})" for row in sizes.values())
        cells.append([kind.replace("_", " "), *costs])
    return markdown_table(["AP50 lost (errors)", *sizes], cells).rstrip()
