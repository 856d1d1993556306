"""The `dape` command. Libraries are imported inside the commands, so that --help is instant."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, BadParameter, Option

from . import adapt_commands, data_commands, protocol_commands
from .arguments import BenchmarkName, check_picture, parse_size
from .console import command

app = typer.Typer(
    help="DAPE detectors and few-shot detection on Detectron2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data = typer.Typer(help="Get and check data sets.", no_args_is_help=True)
app.add_typer(data, name="data")
plot = typer.Typer(help="Draw figures.", no_args_is_help=True)
app.add_typer(plot, name="plot")

ModelFolder = Annotated[Path, Argument(help="A saved model folder.")]
Picture = Annotated[Path, Option(help="A new .png, .svg or .pdf file.", callback=check_picture)]
logger = logging.getLogger("fewshot")


app.command()(adapt_commands.adapt)
app.command()(data_commands.predict)
app.command("eval")(data_commands.evaluate)
app.command()(adapt_commands.export)
data.command()(data_commands.check)
app.command()(protocol_commands.fsod)
app.command("shots")(protocol_commands.draw_shots)
app.command()(protocol_commands.table)


@app.command(
    add_help_option=False,
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)
def train(context: typer.Context) -> None:
    """Train or evaluate one config, with Detectron2's usual flags."""
    from . import train_net

    train_net.main(context.args)


@app.command()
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
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time the papers' models and transformers' Deformable DETR, on the GPU if there is one."""
    height, width = parse_size(size)
    with command():
        from dape_d2.bench.measure import benchmark
        from dape_d2.bench.workload import Workload
        from dape_d2.config import dape_defaults
        from dape_d2.markdown import markdown_table
        from fewshot.bench import ALL_SYSTEMS

        if unknown := [name for name in systems.split(",") if name not in ALL_SYSTEMS]:
            raise BadParameter(f"No system {unknown[0]!r}; choose from {', '.join(ALL_SYSTEMS)}.")
        chosen = {name: ALL_SYSTEMS[name] for name in systems.split(",")}
        device = dape_defaults().MODEL.DEVICE
        workload = Workload(height=height, width=width, batch=batch, objects=objects, device=device)
        logger.info("Measuring %s", workload)
        rows = benchmark(workload, chosen, tasks.split(","), repeats)
        cells = [[v if isinstance(v, str) else f"{v:.3g}" for v in row.values()] for row in rows]
        print(json.dumps(rows, indent=1) if as_json else markdown_table([*rows[0]], cells).rstrip())


@plot.command()
def memory(out: Picture) -> None:
    """Memory kept for backward by LRPE and by the full relation encoding, 300 to 3,000 queries."""
    with command():
        from dape_d2.bench.stored_memory import QUERIES, plot_stored_memory
        from dape_d2.markdown import markdown_table

        curves = plot_stored_memory(out)
        cells = [[name, *(f"{size:.1f}" for size in sizes)] for name, sizes in curves.items()]
        print(markdown_table(["MiB at queries", *map(str, QUERIES)], cells).rstrip())


@plot.command()
def queries(
    model: ModelFolder,
    benchmark: BenchmarkName,
    out: Picture,
    images: Annotated[int, Option(min=1, help="How many test images to use.")] = 500,
) -> None:
    """Where a DAPE model samples its queries, with and without SQS, against object centres."""
    with command():
        from detectron2.modeling import build_model

        from dape_d2.query_plot import plot_queries
        from fewshot import load_model_config
        from fewshot.protocol.registry import load_benchmark

        cfg = load_model_config(model)
        records = load_benchmark(benchmark).test.select(cfg.MODEL.CLASS_NAMES).records[:images]
        for name, distance in plot_queries(cfg, build_model(cfg), records, out).items():
            print(
                f"{name}: the nearest query is {distance:.2%} of the image from an object's centre"
            )


@app.command()
def heads(
    model: ModelFolder,
    benchmark: BenchmarkName,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with each class.")] = False,
) -> None:
    """Score each head of a Sparse R-CNN or CoCo-RCNN, and count the predictions it degrades."""
    with command():
        from detectron2.modeling import build_model

        from dape_d2.markdown import markdown_table
        from fewshot import load_model_config
        from fewshot.protocol.registry import load_benchmark
        from fewshot.report.heads import report_heads

        cfg, loaded = load_model_config(model), load_benchmark(benchmark)
        rows = report_heads(cfg, build_model(cfg), loaded.test, loaded.metric)
        names = [name for name in rows[0] if name != "per_class"]
        cells = [["–" if row[n] is None else f"{row[n]:.3g}" for n in names] for row in rows]
        print(json.dumps(rows, indent=1) if as_json else markdown_table(names, cells).rstrip())


@data.command()
def download(benchmark: Annotated[str, Argument(help="voc, voc07, coco14 or coco17.")]) -> None:
    """Fetch, verify and unpack a benchmark under $DETECTRON2_DATASETS (default: ./datasets)."""
    with command():
        from dape_d2.data.dataset import data_root
        from fewshot.protocol.download import download_benchmark

        download_benchmark(benchmark, data_root())


def main() -> None:
    app()
