"""`dape adapt`, `dape pretrain` and `dape export`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from .console import command
from .data_commands import Data, Images

Effort = Annotated[
    Literal["none", "normal", "high"] | None,
    Option(help="none takes no training step; high takes minutes. By default normal."),
]

logger = logging.getLogger("fewshot")


def adapt(
    data: Data,
    out: Annotated[Path, Option(help="The model folder to create.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config overrides.")
    ] = None,
    shots: Annotated[
        int | None, Option(min=1, help="Learn from at most this many boxes a class.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
    base: Annotated[
        Path | None, Option(help="A model to go on from. It keeps its classes.")
    ] = None,
    effort: Effort = None,
    images: Images = None,
    part: Annotated[str | None, Option(help="By default train, or else trainval.")] = None,
) -> None:
    """Train a detector of your own classes."""
    with command():
        import fewshot

        fewshot.adapt(
            data,
            shots,
            seed=seed,
            effort=effort,
            images=images,
            part=part,
            base=base,
            overrides=overrides or [],
            out=out,
        )
        logger.info("Saved %s. Try it with: dape predict %s IMAGE... --out DIR", out, out)


def pretrain(
    data: Annotated[
        list[Path],
        Option(help="Labelled data. Repeatable; the first gives the classes."),
    ],
    out: Annotated[Path, Option(help="The run's folder. A run there is resumed.")],
    overrides: Annotated[
        list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config overrides.")
    ] = None,
) -> None:
    """Train a general model, for `adapt` to start from."""
    with command():
        from fewshot.general.training import pretrain

        model = pretrain(data, out, overrides or [])
        logger.info("Saved %s. Give it to dape adapt as MODEL.WEIGHTS.", model)


def export(
    model: Annotated[Path, Argument(help="A model folder from `dape adapt`.")],
    out: Annotated[Path, Option(help="The .onnx file to create.")],
) -> None:
    """Write a model, backbone and classes included, as one ONNX file."""
    with command():
        from fewshot.own_data.export import export_onnx

        for name in ("torch.onnx", "onnxscript", "onnx_ir"):  # they narrate their optimisations
            logging.getLogger(name).setLevel(logging.ERROR)
        export_onnx(model, out)
        logger.info("Wrote %s", out)
