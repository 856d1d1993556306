"""Commands that measure models: `bench`, `plot` and `heads`."""

import json
import logging
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from .arguments import AsJson, BenchmarkName, ModelFolder, OwnMethod, check_picture, parse_size
from .console import command

Picture = Annotated[Path, Option(help="A new .png, .svg or .pdf file.", callback=check_picture)]
logger = logging.getLogger("fewshot")


def bench(
    size: Annotated[str, Option(help="Height x width.")] = "800x1333",
    batch: Annotated[int, Option(min=1)] = 1,
    objects: Annotated[int, Option(min=1, help="Objects an image.")] = 7,
    systems: Annotated[
        str,
        Option(
            help="Any of transformers, dape, mask-dape, lora, meta-dape, sparse-rcnn, coco-rcnn "
            "and tfa, separated by commas. Ratios are to the first."
        ),
    ] = "transformers,dape",
    tasks: Annotated[str, Option(help="Separated by commas.")] = "inference,training,attention",
    repeats: Annotated[int, Option(min=1)] = 3,
    as_json: AsJson = False,
) -> None:
    """Time the papers' models and transformers' Deformable DETR, on the GPU if there is one."""
    height, width = parse_size(size)
    with command():
        from dape_d2.analysis.bench.measure import benchmark
        from dape_d2.analysis.bench.workload import Workload
        from dape_d2.config import dape_defaults
        from fewshot.bench import ALL_SYSTEMS

        if unknown := [name for name in systems.split(",") if name not in ALL_SYSTEMS]:
            raise BadParameter(f"No system {unknown[0]!r}; choose from {', '.join(ALL_SYSTEMS)}.")
        chosen = {name: ALL_SYSTEMS[name] for name in systems.split(",")}
        device = dape_defaults().MODEL.DEVICE
        workload = Workload(height=height, width=width, batch=batch, objects=objects, device=device)
        logger.info("Measuring %s", workload)
        rows = []
        try:
            for row in benchmark(workload, chosen, tasks.split(","), repeats):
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
