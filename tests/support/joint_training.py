"""The work of the distributed tests' processes, which must be able to import it."""

from pathlib import Path

import torch
from builders import SMALL_MAPS, SMALL_VIT, config, randomise
from detectron2.utils import comm

from dape_d2.engine.inference import evaluate
from dape_d2.engine.trainer import Trainer
from dape_d2.evaluation import coco_average_precision

# SGD's step is proportional to the gradient; Adam would blow rounding up to a whole step.
STEPS = [
    *("SOLVER.OPTIMIZER", "sgd", "SOLVER.MAX_ITER", 2, "SOLVER.BASE_LR", 0.1),
    *("SOLVER.IMS_PER_BATCH", 4, "DATALOADER.NUM_WORKERS", 0, "TEST.IMS_PER_BATCH", 1),
]
VARIED = ["INPUT.MIN_SIZE_TRAIN", "[64, 96, 128]"]
COCO_RCNN = [*VARIED, "MODEL.META_ARCHITECTURE", "CoCoRCNN", "COCO_RCNN.REGULARISER"]
MASKS = ["MODEL.META_ARCHITECTURE", "MaskDAPE", "MODEL.MASK_ON", True]
CASES = {
    "dape": ("tiny.yaml", *VARIED),
    "accumulated": ("tiny.yaml", *VARIED, "SOLVER.ACCUMULATION_STEPS", 2),
    "mask-dape": ("lite.yaml", *SMALL_VIT, *VARIED, *MASKS, "MODEL.MASK_DAPE.DIM", 16),
    "box masks": ("mask_lite.yaml", *SMALL_VIT, *VARIED),
    "meta-dape": ("fewshot/meta-dape_tiny.yaml", *VARIED),
    "class maps": ("fewshot/class-maps_lite.yaml", *SMALL_MAPS, *VARIED),
    "iou-supct": ("fewshot/coco-rcnn_tiny.yaml", *COCO_RCNN, "iou-supct"),
    "contrastive": ("fewshot/coco-rcnn_tiny.yaml", *COCO_RCNN, "contrastive"),
    "tfa": ("fewshot/tfa_tiny.yaml", *VARIED),
}


class Perturbed(Trainer):
    def build_model(self, cfg):
        model = randomise(super().build_model(cfg))
        # In 32 bits, rounding flips ReLUs. Detectron2's heads have no other width.
        (model.backbone if hasattr(model, "roi_heads") else model).double()
        if hasattr(model, "roi_heads"):
            model.backbone.register_forward_pre_hook(lambda _, x: x[0].double())
            model.backbone.register_forward_hook(lambda *x: {k: v.float() for k, v in x[2].items()})
        return model


def train_and_detect(dataset, folder: Path):
    """Save each case's change of weights, and its detections on three images."""
    outcomes = {}
    for case, (name, *overrides) in CASES.items():
        options = [*STEPS, *overrides, "OUTPUT_DIR", folder / case]
        trainer = Perturbed(config(*options, name=name), dataset)
        before = {key: tensor.clone() for key, tensor in trainer.model.state_dict().items()}
        trainer.train()
        test = type(dataset)(dataset.classes, dataset.records[:3])
        found = evaluate(trainer.cfg, trainer.model, test, coco_average_precision).detections()
        after = trainer.model.state_dict()
        outcomes[case] = (
            {k: after[k].double() - v.double() for k, v in before.items()},
            tuple(found),
        )
    if comm.is_main_process():
        torch.save(outcomes, folder / "outcomes.pth")
