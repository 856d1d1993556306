"""Config keys for adaptation and for the methods' models, and the config of a method."""

from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

import dape_d2
from dape_d2.config import dape_defaults, packaged_configs
from dape_d2.utils.errors import DapeError

from .methods import class_maps, coco_rcnn, meta_dape, sparse_rcnn, tfa  # noqa: F401
from .validation import check_fewshot_config, check_fewshot_values


def add_fewshot_config(cfg: CfgNode) -> None:
    """`SOLVER` and `INPUT` describe base training; `ADAPT` holds what differs on the shots."""
    adapt = cfg.ADAPT = CfgNode()
    # Training on the shots lasts for the longest of these three, up to MAX_ITER if that is set.
    adapt.EPOCHS = 100
    adapt.MIN_ITER = 500
    adapt.ITER_PER_BOX = 0
    adapt.MAX_ITER = 0
    adapt.IMS_PER_BATCH = 16
    adapt.BASE_LR = 5e-5
    # The share of the run after which the rate drops by SOLVER.GAMMA; 0 for a cosine schedule.
    adapt.DECAY_AT = 0.0
    adapt.LR_FACTORS = [["backbone", 0.1], ["sampling_offsets", 0.0]]
    adapt.RANDOM_FLIP = "horizontal"
    # Load each shot with its own copy of the image, as TFA does, not an image's shots together.
    adapt.RECORD_PER_BOX = False
    # The adapted model's architecture, if it is not the base model's.
    adapt.META_ARCHITECTURE = ""
    # The next five are for Meta-DAPE on class maps.
    # The base model's classes keep their supports, and are not trained.
    adapt.KEEP_KNOWN = False
    # Classes that each image is asked for.
    adapt.WAYS = 2
    # What reaches this level in a class map may be an unlabelled object; 0 trusts the labels.
    adapt.DOUBT_LEVEL = 0.15
    # How much of mosaics to add to the shots' images.
    adapt.MOSAIC_MEGAPIXELS = 0.0
    # The share of their pieces that may be turned on their side or head.
    adapt.MOSAIC_TURNS = 0.0
    # For Sparse R-CNN and CoCo-RCNN.
    adapt.DEEP_SUPERVISION = True

    lora = cfg.LORA = CfgNode()
    lora.RANK = 16
    lora.ALPHA = 32.0
    # Linear layers whose name holds one of these get an adapter.
    lora.TARGETS = ["value_proj", "output_proj", "self_attention.", "ffn."]

    meta = cfg.META = CfgNode()
    # Classes in an episode, and in one pass of the decoder at test time.
    meta.WAYS = 5
    # In training, a support is the mean of 1 to this many objects.
    meta.MAX_SHOTS = 1
    # Set by the method while it trains on shots.
    meta.ON_SHOTS = False
    # The rest is for Meta-DAPE on class maps, which is asked for an image's likeliest classes.
    meta.TEST_WAYS = 4
    meta.STEM_DIM = 32
    # Clusters of the training images' tokens, and how far they draw a single support to them.
    meta.WORDS = 2048
    meta.WORD_WEIGHT = 2.0
    # In base training, the share of classes that must be found from their similarities alone.
    meta.BLIND_SHARE = 0.3

    sparse = cfg.SPARSE_RCNN = CfgNode()
    sparse.NUM_PROPOSALS = 300
    sparse.NUM_HEADS = 6
    sparse.HIDDEN_DIM = 256
    sparse.DYNAMIC_DIM = 64
    sparse.FFN_DIM = 2048
    sparse.ATTENTION_HEADS = 8
    # Cells along each side of a pooled box.
    sparse.RESOLUTION = 7
    sparse.DEEP_SUPERVISION = True

    coco = cfg.COCO_RCNN = CfgNode()
    # supct, or a row of the paper's Table 3: hard-deepest, hard-lowest, distillation, contrastive,
    # iou-supct or input-supct. With none, only the class encodings are left.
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
    # The frozen network behind the class encodings: a timm name, and a local file of its weights.
    coco.ENCODER = "resnet101.tv_in1k"
    coco.ENCODER_PRETRAINED = True
    coco.ENCODER_FILE = ""
    # Decides which proposal gets which class's encoding at test time.
    coco.ASSIGNMENT_SEED = 0

    cfg.TFA = CfgNode()
    # Steps of the novel-only model that the novel rows start from; with 0 they start at random.
    cfg.TFA.NOVEL_FIRST_ITER = 0
    cfg.TFA.NOVEL_FIRST_LR = 0.01


def fewshot_defaults() -> CfgNode:
    cfg = dape_defaults()
    add_fewshot_config(cfg)
    return cfg


def load_config(name: str | Path, overrides: Sequence[str] = ()) -> CfgNode:
    """`dape_d2.load_config` with this package's keys."""
    cfg = dape_d2.load_config(name, overrides, fewshot_defaults())
    check_fewshot_values(cfg)
    check_fewshot_config(cfg)
    return cfg


def load_model_config(folder: str | Path, overrides: Sequence[str] = ()) -> CfgNode:
    """The config under which `build_model` and `DefaultPredictor` give a saved model."""
    cfg = dape_d2.load_model_config(folder, overrides, fewshot_defaults())
    check_fewshot_config(cfg)
    return cfg


def method_files() -> dict[tuple[str, ...], Path]:
    """The packaged `fewshot/<method>_<preset>.yaml` files, by method and preset."""
    files = sorted((packaged_configs() / "fewshot").glob("*.yaml"))
    return {tuple(file.stem.rsplit("_", 1)): file for file in files}


def method_config(
    method: str, preset: str, overrides: Sequence[str] = (), family: str = ""
) -> CfgNode:
    """Read a method's config, or its version for a benchmark family."""
    choices = method_files()
    if (method, preset) not in choices:
        known = ", ".join("/".join(choice) for choice in choices)
        raise DapeError(f"There is no method/preset {method}/{preset}; choose from {known}.")
    file = choices[method, preset]
    special = file.parent / family / file.name
    return load_config(special if special.is_file() else file, overrides)
