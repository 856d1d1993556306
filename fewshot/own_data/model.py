"""What `adapt` and `load` give."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from dape_d2.data.dataset import Record
from dape_d2.data.memory import Data, open_data
from dape_d2.evaluation.report import Report
from dape_d2.predict import assessment, suggestions
from dape_d2.predict.outputs import log_skipped, plan_outputs
from dape_d2.predict.predictor import Predictor
from dape_d2.predict.saving import save_formats
from dape_d2.utils.errors import DapeError
from dape_d2.utils.files import atomic_folder, require_new

from ..config import load_model_config
from ..export.file import export_onnx
from ..methods.class_maps import ClassMaps


class Model(Predictor):
    """
    Attributes:
        report: from `adapt`, if it had validation data or an `out`.
    """

    report: Report | None = None

    def evaluate(
        self,
        data: Data,
        *,
        images: str | Path | None = None,
        part: str | None = None,
        threshold: float | None = None,
        tiles: bool = True,
        metric: str = "coco",
        with_training_images: bool = False,
    ) -> Report:
        """As `dape eval`: on the test part of annotations, or on (image, boxes by name) pairs."""
        dataset = open_data(data, images, part, "test")
        if self.wanted != self.classes:
            dataset = dataset.select([name for name in dataset.classes if name in self.wanted])
        return assessment.evaluate(self, dataset, threshold, tiles, metric, with_training_images)

    def suggest(
        self, inputs: str | Path | Sequence[str | Path], count: int, out: str | Path
    ) -> list[Record]:
        """As `dape suggest`. Returns the chosen images, best first, as `predictions.json` would."""
        require_new(out := Path(out), folder=True)
        if count < 1:
            raise DapeError(f"Cannot choose {count} images.")
        paths = [inputs] if isinstance(inputs, str | Path) else inputs
        plan = plan_outputs([*map(Path, paths)], out)
        log_skipped(plan)
        if not (candidates := [*suggestions.survey(self, plan.pictures)]):
            raise DapeError("None of the inputs is a readable image that is new to the model.")
        known = np.zeros(len(self.classes))
        if isinstance(self.model, ClassMaps):
            known = self.model.bank.counts.cpu().numpy()
        chosen = suggestions.choose(candidates, known, count)
        classes = [{"id": id_, "name": name} for id_, name in zip(self.class_ids, self.classes)]
        # In the order of their files, each video is decoded once.
        order = sorted(chosen, key=lambda e: (e["file"], e.get("page", 0), e.get("frame", 0)))
        with atomic_folder(out) as folder:
            save_formats(order, classes, ["coco"], folder)
        return chosen

    def export(self, path: str | Path, *, int8: bool = False, batch: bool = False) -> None:
        """Write a new ONNX file, as `dape export` does."""
        with TemporaryDirectory() as folder:
            self.save(folder)
            export_onnx(Path(folder), Path(path), int8, batch)


def load(
    path: str | Path, overrides: Sequence[str] = (), method: str | Path | None = None
) -> Model:
    """A saved model. `load_model_config` describes the arguments."""
    return Model(load_model_config(path, overrides, method))
