"""Commands for benchmarks: `fsod`, `shots`, `table` and `data download`."""

import json
import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from .adapt_commands import Effort
from .arguments import (
    AsJson,
    BenchmarkName,
    check_picture,
    parse_seeds,
    parse_shots,
    parse_splits,
    parse_sweep,
)
from .console import command
from .sharing import Jobs, NumGpus, OnSlurm, Sbatch

Setting = Annotated[str, Option(help="generalized or novel.")]
SamplerName = Annotated[str | None, Option("--sampler", help="exact (the default) or tfa.")]
ShotsFrom = Annotated[
    Path | None, Option(help="A folder of TFA's, DeFRCN's, Meta-YOLO's or Meta-DETR's shot files.")
]
logger = logging.getLogger("fewshot")


def fsod(
    benchmark: Annotated[
        str,
        Argument(
            help="voc, voc07, voc07-dev, coco14, coco17, demo, a YAML file, or a folder with one "
            "or more data sets whose classes are all novel."
        ),
    ],
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[SPLIT] [SHOTS] [KEY VALUE]...",
            help="split1 (the default) or split1,2,3; 10shot (the default) or 1,2,3,5,10shot; "
            "then config overrides.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            help="One or more of class-maps,meta-dape,finetune,lora,sparse-rcnn,coco-rcnn,tfa, or "
            "the path or import name of your own module. By default class-maps, and "
            "finetune for demo."
        ),
    ] = None,
    preset: Annotated[
        str | None, Option(help="lite (the default), paper, tiny (demo's) or large.")
    ] = None,
    seeds: Annotated[
        str | None, Option(help="Such as 0-9. By default the sampler's first ten; three for demo.")
    ] = None,
    setting: Setting = "generalized",
    part: Annotated[
        str | None, Option(help="Of a folder's data sets: test (the default) or val.")
    ] = None,
    effort: Effort = None,
    sampler: SamplerName = None,
    shots_from: ShotsFrom = None,
    retrain: Annotated[
        bool, Option("--retrain", help="Train the base model even if one comes with the package.")
    ] = False,
    base: Annotated[
        Path | None, Option(help="A model to keep as the base model, whatever code trained it.")
    ] = None,
    out: Annotated[Path | None, Option(help="By default, output/BENCHMARK.")] = None,
    num_gpus: NumGpus = 1,
    slurm: OnSlurm = False,
    sbatch: Sbatch = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the stages; run nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train on base classes, adapt to K shots for each seed, test, and print the table."""
    splits, shots, overrides = parse_sweep(words or [])
    chosen_seeds = None if seeds is None else parse_seeds(seeds)
    jobs = Jobs.parse(num_gpus, slurm, sbatch)
    if slurm and num_gpus > 1:
        raise BadParameter("Slurm runs all of a sweep's jobs at once: leave out --num-gpus.")
    if base and retrain:
        raise BadParameter("Give either --base or --retrain.")
    with command():
        from fewshot.pipeline.sweep import Sweep
        from fewshot.protocol.registry import BENCHMARKS, load_benchmark

        build: Callable[..., Sweep] = Sweep
        if benchmark not in BENCHMARKS and Path(benchmark).is_dir():
            from fewshot.own_data.domain_sweep import DomainSweep
            from fewshot.protocol.domains import load_domains

            loaded, *others = load_domains(Path(benchmark), part or "test")
            build = partial(DomainSweep, others=others)
            overrides = [*overrides, "ADAPT.EFFORT", effort] if effort else overrides
        elif part or effort:
            raise BadParameter(f"--{'part' if part else 'effort'} goes with a folder of data sets.")
        else:
            loaded = load_benchmark(benchmark)
        out = out or Path("output", loaded.name)
        sweep = build(
            benchmark=loaded,
            splits=splits,
            shots=shots,
            seeds=chosen_seeds,
            methods=list(dict.fromkeys((method or loaded.method).split(","))),
            preset=preset or loaded.preset,
            setting=setting,
            sampler=sampler,
            shots_from=shots_from,
            retrain=retrain,
            base=base,
            out=out,
            overrides=overrides,
            executor=jobs.executor(out / "slurm"),
        )
        (_list_stages if dry_run else _run_sweep)(sweep, as_json)


def _list_stages(sweep: Any, as_json: bool) -> None:
    from fewshot.pipeline.stage import with_ancestors

    rows = [{"stage": str(s.folder), "done": s.done} for s in with_ancestors(sweep.stages)]
    lines = (f"{'done ' if row['done'] else 'to do'}  {row['stage']}" for row in rows)
    print(json.dumps(rows, indent=1) if as_json else "\n".join(lines))
    logger.info("%d of %d stages are left", sum(not row["done"] for row in rows), len(rows))


def _run_sweep(sweep: Any, as_json: bool) -> None:
    from dape_d2.utils.files import write_json, write_text
    from fewshot.pipeline.steps import PICTURES_FOLDER
    from fewshot.report.formats import to_markdown
    from fewshot.report.layouts import build_table
    from fewshot.report.rows import aggregate

    rows = aggregate(sweep.run())
    text = to_markdown([build_table(rows, "datasets" if sweep.benchmark.dataset else "metrics")])
    write_text(sweep.table_name.with_suffix(".md"), text)
    write_json(sweep.table_name.with_suffix(".json"), rows)
    logger.info("Table: %s.md", sweep.table_name)
    if finished := next((stage for stage in sweep.stages if stage.done), None):
        logger.info("Pictures: %s", finished.folder / PICTURES_FOLDER)
    print(json.dumps(rows, indent=1) if as_json else text.rstrip())
    if failed := sum(len(row["failed"]) for row in rows):
        sys.exit(
            f"Error: {failed} of {len(sweep.runs)} runs failed. The same command retries them."
        )


def draw_shots(
    benchmark: BenchmarkName,
    split: Annotated[str, Argument(help="Such as split1.")],
    shots: Annotated[str, Argument(help="Such as 10shot.")],
    out: Annotated[Path, Option(help="The COCO JSON file to write.")],
    seed: Annotated[int, Option(min=0)] = 0,
    setting: Setting = "generalized",
    sampler: SamplerName = None,
    shots_from: ShotsFrom = None,
) -> None:
    """Write one K-shot set. It needs the training annotations, and no image."""
    splits, counts = parse_splits(split), parse_shots(shots)
    if len(splits) > 1 or len(counts) > 1:
        raise BadParameter("A shot file holds one split and one K.")
    with command(models=False):
        from fewshot.protocol.registry import load_benchmark
        from fewshot.protocol.samplers import build_sampler
        from fewshot.protocol.shots import Request, write_shots

        loaded = load_benchmark(benchmark)
        request = Request(splits[0], loaded.split(splits[0]).classes(setting), counts[0], seed)
        write_shots(build_sampler(loaded, sampler, shots_from).draw(request), out)
        logger.info("Wrote %s; its file names are relative to %s", out, loaded.root)


def table(
    runs: Annotated[list[Path], Argument(help="Output folders of sweeps, or result files.")],
    text_format: Annotated[str, Option("--format", help="md, latex, csv or json.")] = "md",
    layout: Annotated[
        str | None, Option(help="grid (VOC's default), metrics (COCO's), datasets or classes.")
    ] = None,
    metric: Annotated[
        str | None, Option(help="The score of a grid or plot: nAP50 for VOC, nAP for COCO.")
    ] = None,
    published: Annotated[bool, Option("--published", help="Add the papers' figures.")] = False,
    versus: Annotated[
        str | None, Option(metavar="METHOD|FOLDER", help="Add paired differences from these runs.")
    ] = None,
    interval: Annotated[
        Literal["student", "tfa"], Option(help="Student's 95% interval, or the published formula.")
    ] = "student",
    caption: Annotated[str, Option(help="For LaTeX: text that goes before the notes.")] = "",
    label: Annotated[str, Option(help="For LaTeX: the name to refer to the table by.")] = "",
    plot_shots: Annotated[
        Path | None, Option(help="A new picture of the score against K.", callback=check_picture)
    ] = None,
    plot_seeds: Annotated[
        Path | None, Option(help="A new picture of the running mean.", callback=check_picture)
    ] = None,
) -> None:
    """Print the tables of finished runs, and draw their plots."""
    if plot_shots and plot_shots == plot_seeds:
        raise BadParameter("--plot-shots and --plot-seeds need a file each.")
    if (caption or label) and text_format != "latex":
        raise BadParameter("--caption and --label need --format latex.")
    if versus and interval != "student":
        raise BadParameter("Differences have Student's interval; drop --interval or --versus.")
    with command(models=False):
        from dape_d2.utils.files import write_figure
        from fewshot.report.formats import FORMATS, to_latex
        from fewshot.report.layouts import build_table, by_benchmark
        from fewshot.report.published import published_rows
        from fewshot.report.record import read_outcomes
        from fewshot.report.rows import aggregate, differences

        if text_format not in (*FORMATS, "json"):
            raise BadParameter(f"--format is {text_format!r}; choose md, latex, csv or json.")
        outcomes = sorted(read_outcomes(runs), key=lambda outcome: outcome.conditions.method)
        paired = []
        if versus:
            named = [outcome for outcome in outcomes if outcome.conditions.method == versus]
            references = named or read_outcomes([Path(versus)])
            paired = differences(outcomes, references)
            outcomes += [outcome for outcome in references if outcome not in outcomes]
        rows = aggregate(outcomes, interval)
        if published:
            rows += (more := published_rows(rows))
            if not more:
                logger.warning("The papers have no figures for these benchmarks, splits and K.")
        groups = (*by_benchmark(rows), *by_benchmark(paired))
        tables = [build_table(group, layout, metric) for group in groups]
        if plot_shots or plot_seeds:
            from fewshot.report import plots

            for path, plot in ((plot_shots, plots.plot_shots), (plot_seeds, plots.plot_seeds)):
                if path:
                    write_figure(path, plot(paired or rows, metric))
        if text_format == "json":
            print(json.dumps(rows + paired, indent=1))
        else:
            write = partial(to_latex, caption=caption, label=label)
            print((write if text_format == "latex" else FORMATS[text_format])(tables).rstrip())


def download(benchmark: Annotated[str, Argument(help="voc, voc07, coco14 or coco17.")]) -> None:
    """Fetch, verify and unpack a benchmark under $DETECTRON2_DATASETS (default: ./datasets)."""
    with command(models=False):
        from dape_d2.data.dataset import data_root
        from fewshot.protocol.download import download_benchmark

        download_benchmark(benchmark, data_root())
