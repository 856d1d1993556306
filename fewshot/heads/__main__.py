"""`python -m fewshot.heads MODEL NAME`: store a trained model folder as a head, in float16."""

import shutil
from pathlib import Path

import typer
from safetensors.torch import save

from dape_d2.weights import read_weights
from dape_d2.weights.folder import CONFIG, IMAGES, MANIFEST, WEIGHTS

from . import FOLDER


def store(model: Path, name: str) -> None:
    tensors = read_weights(model).tensors
    (head := FOLDER / name).mkdir(exist_ok=True)
    halved = {key: x.half() if x.is_floating_point() else x for key, x in tensors.items()}
    (head / WEIGHTS).write_bytes(save(halved))
    for file in (CONFIG, IMAGES, MANIFEST):
        shutil.copyfile(model / file, head / file)


typer.run(store)
