"""`dape data check`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .arguments import AsJson
from .console import command

Data = Annotated[
    Path,
    Argument(help="COCO, VOC, YOLO, LabelMe, Label Studio, CVAT or CSV: a file, folder or zip."),
]
Images = Annotated[Path | None, Option(help="The images' folder, if it is not in a usual place.")]
EXAMPLES_SHOWN = 5
FOLDERS_SHOWN = 40


def check(
    data: Data,
    images: Images = None,
    part: Annotated[str | None, Option(help="train, val or test; by default all.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a data set holds and what is wrong with it."""
    with command(models=False):
        from dape_d2.data.check import check_data
        from dape_d2.utils.markdown import markdown_table

        report = check_data(data, images, part)
        if as_json:
            print(json.dumps(report, indent=1))
            return
        parts = ", ".join(f"{name} {count}" for name, count in report["parts"].items())
        where = f" ({parts})" if [*report["parts"]] != ["all"] else ""
        print(f"{report['images']} images{where}, {report['instances']} objects\n")
        rows = [[name, str(count)] for name, count in report["classes"].items()]
        print(markdown_table(["class", "objects"], rows))
        print(markdown_table(["folder", "kind", "status", "files"], _inventory(report["files"])))
        for kind, count in Counter(problem["kind"] for problem in report["problems"]).items():
            print(f"{kind.replace('_', ' ')}: {count}")
            messages = [p["message"] for p in report["problems"] if p["kind"] == kind]
            if count > EXAMPLES_SHOWN:
                messages[EXAMPLES_SHOWN:] = ["--json lists the rest."]
            print(*(f"  {message}" for message in messages), sep="\n")
        if not report["problems"]:
            print("No problems.")


def _inventory(files: list[dict[str, Any]]) -> list[list[str]]:
    """A row for each folder, kind and status. Past a screenful, folders are summed."""
    counts: Counter[tuple[str, str, str]] = Counter()
    for index, row in enumerate(files):
        folder = row["folder"] if index < FOLDERS_SHOWN else "(others)"
        counts[folder, row["kind"], row["status"]] += row["count"]
    return [[*key, str(count)] for key, count in counts.items()]
