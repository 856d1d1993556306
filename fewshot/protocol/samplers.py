"""Sources of shots by name."""

from pathlib import Path

from dape_d2.utils.errors import DapeError

from .benchmark import Benchmark
from .exact_sampler import ExactSampler
from .published_shots import PublishedShots
from .shots import Sampler
from .tfa_sampler import TfaSampler

SAMPLERS = {sampler.name: sampler for sampler in (ExactSampler, TfaSampler)}


def build_sampler(benchmark: Benchmark, name: str | None, folder: Path | None) -> Sampler:
    """For `--sampler` and `--shots-from`."""
    if folder is not None:
        if name is not None:
            raise DapeError("Give either --sampler or --shots-from, not both.")
        return PublishedShots(benchmark, folder)
    if (name := name or ExactSampler.name) not in SAMPLERS:
        raise DapeError(f"There is no sampler {name!r}; choose from {', '.join(SAMPLERS)}.")
    return SAMPLERS[name](benchmark)
