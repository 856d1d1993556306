"""`dape data check`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from .arguments import AsJson
from .console import command

Data = Annotated[
    Path, Argument(help="A COCO .json file, a VOC folder or list, or a YOLO folder or data.yaml.")
]
Images = Annotated[Path | None, Option(help="The images' folder, if it is not in a usual place.")]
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
        from dape_d2.utils.markdown import markdown_table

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
