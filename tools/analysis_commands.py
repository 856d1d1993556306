"""Commands that measure models: `bench`, `plot` and `heads`."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from .arguments import AsJson, BenchmarkName, ModelFolder, OwnMethod, check_picture, parse_size
from .console import command
from .data_commands import Images

Picture = Annotated[Path, Option(help="A new .png, .svg or .pdf file.", callback=check_picture)]
logger = logging.getLogger("fewshot")


def bench(
    data: Annotated[
        Path | None,
        Option(help="Labelled data: time adapt, predict, video and the exported file on it."),
    ] = None,
    images: Images = None,
    size: Annotated[
        str | None,
        Option(help="Height x width. By default 800x1333; with --data, each one's own."),
    ] = None,
    batch: Annotated[int, Option(min=1)] = 1,
    objects: Annotated[int, Option(min=1, help="Objects an image.")] = 7,
    systems: Annotated[
        str | None,
        Option(
            help="Any of transformers, dape, mask-dape, lora, meta-dape, sparse-rcnn, coco-rcnn "
            "and tfa, separated by commas; with --data, of rfdetr, ultralytics and class-maps. "
            "Ratios are to the first."
        ),
    ] = None,
    tasks: Annotated[str | None, Option(help="Separated by commas. By default all.")] = None,
    repeats: Annotated[int, Option(min=1)] = 3,
    as_json: AsJson = False,
) -> None:
    """Time our models beside their peers, on the GPU if there is one."""
    height, width = parse_size(size or "800x1333")
    if (data and (batch, objects) != (1, 7)) or (images and not data):
        raise BadParameter("--images goes with --data, and --batch and --objects without it.")
    if data and size and (height != width or height % 32):
        raise BadParameter("With --data, --size is a square whose side is a multiple of 32.")
    with command(), ExitStack() as stack:
        from dape_d2.analysis.bench import measure
        from dape_d2.analysis.bench.workload import Workload
        from dape_d2.config import dape_defaults
        from fewshot.bench import own_data, papers, peers

        known: measure.Systems = peers.SYSTEMS if data else papers.ALL_SYSTEMS
        names = (systems or ("rfdetr,class-maps" if data else "transformers,dape")).split(",")
        if unknown := [name for name in names if name not in known]:
            raise BadParameter(f"No system {unknown[0]!r}; choose from {', '.join(known)}.")
        chosen, all_tasks = (
            {name: known[name] for name in names},
            (own_data if data else measure).TASKS,
        )
        wanted = tasks.split(",") if tasks else all_tasks
        measure.check_choice(chosen, wanted, all_tasks)
        device = dape_defaults().MODEL.DEVICE
        workload: measure.Setting = Workload(
            height=height, width=width, batch=batch, objects=objects, device=device
        )
        if data:
            side = height if size else None
            own = own_data.OwnData(data=data, images=images, side=side, device=device)
            workload = stack.enter_context(own.prepared())
        logger.info("Measuring %s", workload)
        rows = []
        try:
            for row in measure.benchmark(workload, chosen, wanted, repeats):
                rows.append(row)
        finally:  # a task that runs out of memory must not cost those before it
            if rows:
                print(json.dumps(rows, indent=1) if as_json else _table(rows, [*rows[0]]))


def memory(out: Picture) -> None:
    """Memory kept for backward by LRPE and by the full relation encoding, 300 to 3,000 queries."""
    with command():
        from dape_d2.analysis.stored_memory import QUERIES, plot_stored_memory
        from dape_d2.utils.markdown import markdown_table

        curves = plot_stored_memory(out)
        cells = [[name, *(f"{size:.1f}" for size in sizes)] for name, sizes in curves.items()]
        print(markdown_table(["MiB at queries", *map(str, QUERIES)], cells).rstrip())


def queries(
    model: ModelFolder,
    benchmark: BenchmarkName,
    out: Picture,
    images: Annotated[int, Option(min=1, help="How many test images to use.")] = 500,
    method: OwnMethod = None,
) -> None:
    """Where a DAPE model samples its queries, with and without SQS, against object centres."""
    with command():
        from detectron2.modeling import build_model

        from dape_d2.analysis.query_plot import plot_queries
        from fewshot import load_model_config
        from fewshot.protocol.registry import load_benchmark

        cfg = load_model_config(model, method=method)
        records = load_benchmark(benchmark).test.select(cfg.MODEL.CLASS_NAMES).records[:images]
        for name, distance in plot_queries(cfg, build_model(cfg), records, out).items():
            print(
                f"{name}: the nearest query is {distance:.2%} of the image from an object's centre"
            )


def heads(
    model: ModelFolder,
    benchmark: BenchmarkName,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each class.")] = False,
    method: OwnMethod = None,
) -> None:
    """Score each head of a Sparse R-CNN or CoCo-RCNN, and count the predictions it degrades."""
    with command():
        from detectron2.modeling import build_model

        from fewshot import load_model_config
        from fewshot.protocol.registry import load_benchmark
        from fewshot.report.heads import report_heads

        cfg, loaded = load_model_config(model, method=method), load_benchmark(benchmark)
        rows = report_heads(cfg, build_model(cfg), loaded.test, loaded.metric)
        names = [name for name in rows[0] if name != "per_class"]
        print(json.dumps(rows, indent=1) if as_json else _table(rows, names))


def _table(rows: list[dict[str, Any]], names: list[str]) -> str:
    from dape_d2.utils.markdown import markdown_table

    def text(value: Any) -> str:
        return "–" if value is None else value if isinstance(value, str) else f"{value:.3g}"

    return markdown_table(names, [[text(row[name]) for name in names] for row in rows]).rstrip()
