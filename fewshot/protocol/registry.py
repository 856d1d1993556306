"""Benchmarks by name."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from dape_d2.utils.errors import DapeError

from . import coco, demo, voc
from .benchmark import Benchmark
from .custom import load_custom

BENCHMARKS: dict[str, Callable[[], Benchmark]] = {
    "voc": voc.load_voc,
    "voc07": voc.load_voc07,
    "voc07-dev": voc.load_voc07_dev,
    "coco14": coco.load_coco14,
    "coco17": coco.load_coco17,
    "demo": demo.load_demo,
}


def load_benchmark(name: str) -> Benchmark:
    """`name` may also be the path of a YAML file."""
    if Path(name).suffix.lower() in (".yaml", ".yml"):
        custom = load_custom(Path(name))
        # It must not pass for the published benchmark of the same name.
        return replace(custom, name=Path(name).name) if custom.name in BENCHMARKS else custom
    if name not in BENCHMARKS:
        raise DapeError(
            f"There is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}, or name a "
            ".yaml file, or for a sweep a folder of data."
        )
    return BENCHMARKS[name]()
