"""Benchmarks by name."""

from collections.abc import Callable

from dape_d2.errors import DapeError

from . import demo, voc
from .benchmark import Benchmark

BENCHMARKS: dict[str, Callable[[], Benchmark]] = {
    "voc": voc.load_voc,
    "voc07": voc.load_voc07,
    "voc07-dev": voc.load_voc07_dev,
    "demo": demo.load_demo,
}


def load_benchmark(name: str) -> Benchmark:
    if name not in BENCHMARKS:
        raise DapeError(f"There is no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}.")
    return BENCHMARKS[name]()
