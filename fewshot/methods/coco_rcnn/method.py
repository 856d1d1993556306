"""CoCo-RCNN's settings."""

from detectron2.config import CfgNode

from dape_d2.config.checks import require_not_negative

from ..sparse_rcnn.method import SparseFinetune


class CoCoFinetune(SparseFinetune):
    presets = "coco-rcnn"

    def add_config(self, cfg: CfgNode) -> None:
        super().add_config(cfg)
        coco = cfg.COCO_RCNN = CfgNode()
        # supct, or a row of the paper's Table 3: hard-deepest, hard-lowest, distillation,
        # contrastive, iou-supct or input-supct. With none, only the class encodings are left.
        coco.REGULARISER = "supct"
        coco.WEIGHT = 1.0
        coco.TEMPERATURE = 0.2
        coco.PROJECTION_DIM = 128
        coco.SHARED_PROJECTOR = False
        # Take positives from the second head on.
        coco.LATER_HEADS = True
        # Equation 3, for large-scale training.
        coco.FALLING_COST = False
        # Background encodings an image.
        coco.NEGATIVES = 10
        coco.CLASS_ENCODINGS = True
        # The frozen network behind the class encodings: a timm name, and a file of its weights.
        coco.ENCODER = "resnet101.tv_in1k"
        coco.ENCODER_PRETRAINED = True
        coco.ENCODER_FILE = ""
        # Decides which proposal gets which class's encoding at test time.
        coco.ASSIGNMENT_SEED = 0

    def check_config(self, cfg: CfgNode) -> None:
        require_not_negative(cfg, "COCO_RCNN.WEIGHT")


METHOD = CoCoFinetune()
