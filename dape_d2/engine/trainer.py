"""The training loop."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase, create_ddp_model, hooks
from detectron2.evaluation import inference_context
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import CommonMetricPrinter, JSONWriter, TensorboardXWriter
from torch import Tensor

from ..config import with_classes
from ..data.dataset import Dataset, Record, hash_images
from ..data.loader import train_batches, training_records
from ..utils.distributed import share_batch_norms
from ..utils.errors import DapeError
from ..utils.files import image_marks
from ..weights import load_weights, save_model, weights_file
from .checkpoint import AtomicCheckpointer
from .solver import OptimizerState, build_optimizer, learning_rate

MODEL_FOLDER = "model"


class Trainer(TrainerBase):
    """Trains the config's model on a data set, and saves it as `OUTPUT_DIR/model`.

    Batches, augmentation and noise are functions of `SEED` and the iteration alone, so a resumed
    run equals an uninterrupted one, and several processes equal one.
    """

    def __init__(
        self, cfg: CfgNode, dataset: Dataset, resume: bool = False, print_period: int = 20
    ) -> None:
        super().__init__()
        self.cfg = cfg = with_classes(cfg, dataset.classes)
        cfg.MODEL.CLASS_IDS = cfg.MODEL.CLASS_IDS or list(dataset.class_ids or ())
        self.output_dir = Path(cfg.OUTPUT_DIR)
        self.seed = max(cfg.SEED, 0)
        self.max_iter = cfg.SOLVER.MAX_ITER
        if not cfg.SOLVER.AMP.ENABLED:
            cfg.MODEL.PRECISION = "fp32"
        clip = cfg.SOLVER.CLIP_GRADIENTS
        self.max_norm = clip.CLIP_VALUE if clip.ENABLED else math.inf
        self.num_chunks = cfg.SOLVER.ACCUMULATION_STEPS
        if cfg.SOLVER.IMS_PER_BATCH % (self.num_chunks * comm.get_world_size()):
            raise DapeError(
                f"A batch of {cfg.SOLVER.IMS_PER_BATCH} images does not divide into "
                f"{comm.get_world_size()} processes x {self.num_chunks} accumulation steps."
            )

        torch.manual_seed(self.seed % 2**64)
        self.dataset = dataset
        self.model = self.build_model(cfg)
        share_batch_norms(self.model)
        self.optimizer = build_optimizer(cfg, self.model)
        self.scaler = torch.GradScaler(
            self.model.device.type, enabled=self.model.precision == "fp16"
        )
        self.checkpointer = AtomicCheckpointer(
            self.model,
            cfg.OUTPUT_DIR,
            optimizer=OptimizerState(self.optimizer, self.model),
            scaler=self.scaler,
        )
        self.start_iter = self._initialise(resume)
        if len(set(comm.all_gather(self.start_iter))) > 1:
            raise DapeError(f"To resume, all machines must see the same {self.output_dir}.")
        self.parallel_model = create_ddp_model(
            self.model, forward_sync_buffers=False, device_ids=None
        )
        self.batches = train_batches(cfg, dataset.records, self.seed, self.start_iter)
        self.register_hooks([hooks.IterationTimer()])
        if comm.is_main_process():
            self.register_hooks(self._output_hooks(print_period))

    def build_model(self, cfg: CfgNode) -> Any:
        return build_model(cfg)

    def finish_model(self) -> None:
        """Give the model its final form, in every process, before it is scored and saved."""
        with inference_context(self.model), torch.no_grad():
            self.model.after_training(self.cfg, self.dataset)

    def _initialise(self, resume: bool) -> int:
        """Load the weights to start from, and return the first iteration."""
        if self.checkpointer.has_checkpoint():
            if not resume:
                raise DapeError(
                    f"{self.output_dir} already holds a run. "
                    "Continue it with --resume, or set another OUTPUT_DIR."
                )
            if (done := self.checkpointer.resume()) is not None:
                return done
        if weights_file(self.output_dir / MODEL_FOLDER).exists():
            raise DapeError(
                f"{self.output_dir} holds a finished model and no checkpoint to resume from. "
                "Set another OUTPUT_DIR, or delete this one."
            )
        if self.cfg.MODEL.WEIGHTS:
            may_grow = self.max_iter > 0 or self.model.learns_without_steps
            load_weights(self.model, Path(self.cfg.MODEL.WEIGHTS), for_training=may_grow)
        elif not (self.max_iter or self.cfg.MODEL.FOLDER):
            raise DapeError("SOLVER.MAX_ITER is 0, and there are no MODEL.WEIGHTS to save.")
        return 0

    def _output_hooks(self, print_period: int) -> list[Any]:
        self.output_dir.mkdir(parents=True, exist_ok=True)
        writers = [
            JSONWriter(str(self.output_dir / "metrics.json")),
            TensorboardXWriter(str(self.output_dir)),
        ]
        return [
            hooks.PeriodicCheckpointer(self.checkpointer, self.cfg.SOLVER.CHECKPOINT_PERIOD),
            hooks.PeriodicWriter(writers),
            hooks.PeriodicWriter([CommonMetricPrinter(self.max_iter)], print_period),
        ]

    def train(self) -> None:
        records = training_records(self.cfg, self.dataset.records)
        for record, hash_ in zip(records, hash_images(records)):
            self.model.training_images |= {*image_marks(record.get("source_hashes", [hash_]))}
        if self.start_iter == 0:
            with inference_context(self.model), torch.no_grad():
                self.model.before_training(self.cfg, self.dataset)
        if self.start_iter < self.max_iter:
            self.model.train()
            super().train(self.start_iter, self.max_iter)
        else:
            self.finish_model()
        if comm.is_main_process():
            if not self.checkpointer.has_checkpoint():  # a run of no steps must be resumable too
                self.checkpointer.save("model_final", iteration=-1)
            save_model(self.model, self.cfg, self.output_dir / MODEL_FOLDER)

    def after_train(self) -> None:
        if self.iter == self.max_iter:  # it is also called after an error
            self.finish_model()
        super().after_train()

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(self.batches)
        data_time = time.perf_counter() - start
        entropy = np.random.SeedSequence([self.seed, self.iter])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

        rate = learning_rate(self.cfg, self.iter)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["lr_factor"]
        self.optimizer.zero_grad()
        losses = self._accumulate_gradients(batch)
        self.scaler.unscale_(self.optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_norm).item()
        # With fp16, overflowing gradients are routine: the scaler skips that step.
        overflow = not (math.isfinite(norm) or self.scaler.is_enabled())
        if any(comm.all_gather(overflow or not all(x.isfinite() for x in losses.values()))):
            raise DapeError(
                f"Training diverged at iteration {self.iter}, on the images "
                f"{', '.join(image['file_name'] for image in batch)}. The loss or its gradient is "
                "not finite; saved checkpoints are intact. Try a lower learning rate."
            )
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.storage.put_scalar("lr", rate, smoothing_hint=False)
        self._log(losses, data_time)

    def _log(self, losses: dict[str, Tensor], data_time: float) -> None:
        """Like `SimpleTrainer.write_metrics`, which differs between Detectron2's versions."""
        own = {name: loss.item() for name, loss in losses.items()}
        if parts := comm.gather((own, data_time)):  # in the main process
            means = {name: sum(part[name] for part, _ in parts) / len(parts) for name in own}
            slowest = max(seconds for _, seconds in parts)
            self.storage.put_scalars(data_time=slowest, total_loss=sum(means.values()), **means)

    def _accumulate_gradients(self, batch: Sequence[Record]) -> dict[str, Tensor]:
        size, divisor = len(batch) // self.num_chunks, self.model.loss_divisor
        whole = divisor(batch) if self.num_chunks > 1 else None  # each call waits for all processes
        no_sync = getattr(self.parallel_model, "no_sync", contextlib.nullcontext)
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self.model.device))
        for start in range(0, len(batch), size):
            chunk = batch[start : start + size]
            # Losses are means, so a chunk counts by its share of what they are means over.
            share = 1.0 if whole is None else divisor(chunk) / whole
            with no_sync() if start + size < len(batch) else contextlib.nullcontext():
                losses = self.parallel_model(chunk)
                self.scaler.scale(share * torch.stack([*losses.values()]).sum()).backward()
            for name, loss in losses.items():
                totals[name] += share * loss.detach()
        return totals
