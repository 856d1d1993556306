"""The `dape` command. Libraries are imported inside the commands, so that --help is instant."""

import json
import logging
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, BadParameter, Option

from .arguments import (
    check_picture,
    parse_seeds,
    parse_shots,
    parse_size,
    parse_splits,
    parse_sweep,
)
from .console import command

app = typer.Typer(
    help="DAPE detectors and few-shot detection on Detectron2.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
data = typer.Typer(help="Get data sets.", no_args_is_help=True)
app.add_typer(data, name="data")
plot = typer.Typer(help="Draw figures.", no_args_is_help=True)
app.add_typer(plot, name="plot")

BenchmarkName = Annotated[str, Argument(help="voc, voc07, voc07-dev or demo.")]
ModelFolder = Annotated[Path, Argument(help="A saved model folder.")]
Picture = Annotated[Path, Option(help="A new .png, .svg or .pdf file.", callback=check_picture)]
logger = logging.getLogger("fewshot")


@app.command()
def fsod(
    benchmark: BenchmarkName,
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[SPLIT] [SHOTS] [KEY VALUE]...",
            help="split1 (the default) or split1,2,3; 10shot (the default) or 1,2,3,5,10shot; "
            "then config overrides.",
        ),
    ] = None,
    method: Annotated[
        str,
        Option(help="One or more of finetune,lora,meta-dape,sparse-rcnn,coco-rcnn,tfa."),
    ] = "finetune",
    preset: Annotated[
        str | None, Option(help="paper, lite (the default) or tiny (demo's).")
    ] = None,
    seeds: Annotated[str | None, Option(help="0-9 by default; 0-2 for demo.")] = None,
    setting: Annotated[str, Option(help="generalized or novel.")] = "generalized",
    out: Annotated[Path | None, Option(help="By default, output/BENCHMARK.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the stages; run nothing.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Train on base classes, adapt to K shots for each seed, test, and print the table."""
    splits, shots, overrides = parse_sweep(words or [])
    chosen_seeds = None if seeds is None else parse_seeds(seeds)
    with command():
        from fewshot.pipeline.stage import with_ancestors
        from fewshot.pipeline.steps import PICTURES_FOLDER
        from fewshot.pipeline.sweep import Sweep
        from fewshot.protocol.registry import load_benchmark
        from fewshot.report.table import aggregate, save_table, to_markdown

        loaded = load_benchmark(benchmark)
        sweep = Sweep(
            benchmark=loaded,
            splits=splits,
            shots=shots,
            seeds=chosen_seeds or range(loaded.num_seeds),
            methods=list(dict.fromkeys(method.split(","))),
            preset=preset or loaded.preset,
            setting=setting,
            out=out or Path("output", loaded.name),
            overrides=overrides,
        )
        if dry_run:
            stages = with_ancestors(sweep.stages)
            rows = [{"stage": str(stage.folder), "done": stage.done} for stage in stages]
            text = "".join(f"{'done ' if s.done else 'to do'}  {s.folder}\n" for s in stages)
        else:
            rows = aggregate(sweep.run())
            text = to_markdown(rows)
            save_table(rows, sweep.table_name)
            logger.info("Table: %s.md", sweep.table_name)
            logger.info("Pictures: %s", sweep.stages[0].folder / PICTURES_FOLDER)
        print(json.dumps(rows, indent=1) if as_json else text.rstrip())


@app.command("shots")
def draw_shots(
    benchmark: BenchmarkName,
    split: Annotated[str, Argument(help="Such as split1.")],
    shots: Annotated[str, Argument(help="Such as 10shot.")],
    out: Annotated[Path, Option(help="The COCO JSON file to write.")],
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Write one K-shot set of the base and novel classes."""
    splits, counts = parse_splits(split), parse_shots(shots)
    if len(splits) > 1 or len(counts) > 1:
        raise BadParameter("A shot file holds one split and one K.")
    with command():
        from fewshot.protocol.registry import load_benchmark
        from fewshot.protocol.shots import ShotSampler, write_shots

        loaded = load_benchmark(benchmark)
        classes = loaded.split(splits[0])
        sampler = ShotSampler(loaded.train, loaded.root)
        write_shots(sampler.draw(classes.base + classes.novel, counts[0], seed), out)
        logger.info("Wrote %s; its file names are relative to %s", out, loaded.root)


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
def download(benchmark: Annotated[str, Argument(help="voc or voc07.")]) -> None:
    """Fetch, verify and unpack a benchmark under $DETECTRON2_DATASETS (default: ./datasets)."""
    with command():
        from dape_d2.data.dataset import data_root
        from fewshot.protocol.download import download_benchmark

        download_benchmark(benchmark, data_root())


def main() -> None:
    app()
