"""Stages that do next to nothing, for worker processes to import."""

import os
from pathlib import Path

from fewshot.pipeline.stage import Stage


def _produce(folder):
    if folder.name.startswith("dies"):
        os._exit(9)
    if folder.name.startswith("raises"):
        raise ValueError("as asked")
    (folder / "product").write_text(str(os.getpid()))


def chore(folder, name, *parents):
    return Stage(
        name=folder / name, key="0", produce=_produce, product=Path("product"), parents=parents
    )
