"""--num-gpus, --slurm and --sbatch: where a command's jobs run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import BadParameter, Option

from .arguments import on_device, parse_options
from .console import log_to_stderr

if TYPE_CHECKING:
    from dape_d2.predict.predictor import Predictor
    from fewshot.pipeline.jobs import Executor
    from fewshot.pipeline.shares import Shares

NumGpus = Annotated[
    int, Option(min=1, help="Run this many jobs at once, each on a GPU or a share of the cores.")
]
OnSlurm = Annotated[bool, Option("--slurm", help="Run the jobs on a Slurm cluster.")]
Sbatch = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="An option for Slurm, such as partition=gpu. Repeatable."),
]


class Jobs(NamedTuple):
    """`sbatch` is None unless they go to Slurm."""

    number: int
    sbatch: dict[str, str] | None

    @classmethod
    def parse(cls, num_gpus: int, slurm: bool, sbatch: list[str] | None) -> "Jobs":
        if sbatch and not slurm:
            raise BadParameter("--sbatch goes with --slurm.")
        return cls(num_gpus, parse_options(sbatch or []) if slurm else None)

    @property
    def elsewhere(self) -> bool:
        return self.number > 1 or self.sbatch is not None

    def executor(self, logs: Path) -> "Executor":
        from fewshot.pipeline.local import Local

        if self.sbatch is None:
            return Local(self.number, log_to_stderr)
        from fewshot.pipeline.slurm import Slurm

        return Slurm(logs, self.sbatch, log_to_stderr)

    def share(self, model: "Model") -> "tuple[Predictor, Shares | None]":
        """The predictor for this process, which leaves the GPUs to the jobs if there are any."""
        from dape_d2.utils.files import cache_root
        from fewshot.config import load_model_config
        from fewshot.pipeline.shares import Shares

        if not self.elsewhere:
            return model.load(), None
        executor = self.executor(cache_root() / "slurm")
        words = executor.hardware(model.overrides)
        nodes = dict(zip(words[::2], words[1::2]))
        model = model._replace(overrides=[*on_device(nodes.get("MODEL.DEVICE")), *model.overrides])
        device = load_model_config(model.folder, model.overrides, model.method).MODEL.DEVICE
        here = model.load("MODEL.DEVICE", "cpu")
        return here, Shares(executor, self.number, model.load, device)


class Model(NamedTuple):
    """What a command's options say of its predictor."""

    folder: Path
    overrides: list[str]
    method: str | None
    classes: list[str] | None = None
    masks: bool = False
    threshold: float | None = None

    def load(self, *more: str) -> "Predictor":
        from fewshot import load

        predictor = load(self.folder, [*self.overrides, *more], self.method)
        predictor = predictor.only(self.classes) if self.classes else predictor
        threshold = predictor.threshold(self.threshold)
        return predictor.with_masks(threshold) if self.masks else predictor
