"""The keys that DAPE adds to Detectron2's."""

import importlib
from collections.abc import Sequence

import torch
from detectron2.config import CfgNode, get_cfg


def add_dape_config(cfg: CfgNode) -> None:
    """Register DAPE's models and add their keys. The defaults are the paper's R50 model."""
    importlib.import_module("..modeling", __package__)
    if not torch.cuda.is_available():
        cfg.MODEL.DEVICE = "cpu"
    # auto, fp32, bf16 or fp16, for training and inference alike.
    cfg.MODEL.PRECISION = "auto"
    # A saved model folder, loaded as the model is built.
    cfg.MODEL.FOLDER = ""
    # Training fills in the names from the data; NUM_CLASSES counts only while there are none.
    cfg.MODEL.CLASS_NAMES = []
    cfg.MODEL.NUM_CLASSES = 80
    # The ids that the user's annotations gave those names, for outputs; empty if they had none.
    cfg.MODEL.CLASS_IDS = []

    timm = cfg.MODEL.TIMM = CfgNode()
    timm.NAME = "resnet50.tv_in1k"
    timm.PRETRAINED = True
    # Weights to use in place of the hub's: a file, or a folder that holds model.safetensors.
    timm.FILE = ""
    # Stages of a hierarchical backbone, or blocks of a frozen ViT; negative counts from the end.
    timm.OUT_INDICES = [-3, -2, -1]
    timm.FREEZE_NORM = True
    # For weights that descend from MSRA's ResNets, such as TFA's checkpoints.
    timm.STRIDE_IN_1X1 = False
    # A frozen ViT attends in windows of this many tokens a side, and to a sample of the rest.
    timm.WINDOW = 0
    # On an x86 CPU, a frozen ViT's linear layers run in 8-bit integers, whatever MODEL.PRECISION.
    timm.INT8 = False
    # Further arguments of timm.create_model.
    timm.KWARGS = CfgNode(new_allowed=True)

    dape = cfg.MODEL.DAPE = CfgNode()
    dape.HIDDEN_DIM = 256
    dape.FFN_DIM = 2048
    dape.NUM_HEADS = 8
    dape.NUM_LEVELS = 4
    dape.NUM_POINTS = 4
    dape.ENCODER_LAYERS = 6
    dape.DECODER_LAYERS = 6
    dape.NUM_QUERIES = 900
    # Side of the finest level's anchors as a fraction of the image; it doubles with each level.
    dape.ANCHOR_SIZE = 0.05
    # Positive denoising queries an image, each with a negative twin; 0 turns denoising off.
    dape.DENOISING_QUERIES = 100
    # Shifted Query Sampler. Off, content queries are learned embeddings.
    dape.SQS = True
    # lrpe, relation (the full N x N encoding) or none.
    dape.POSITION_ENCODER = "lrpe"
    dape.LRPE_RANK = 16
    dape.LRPE_FROZEN_TERM = True
    # One-to-many first stage with NMS. Off, the first stage is matched one-to-one, without NMS.
    dape.ONE_TO_MANY = True
    # 1.0 turns NMS off.
    dape.NMS_THRESH = 0.8
    # NMS looks at this many of the best tokens for each proposal that it must deliver.
    dape.NMS_CANDIDATES = 4
    # Not in the paper: class-agnostic heads plus a linear probe on the backbone's finest map.
    dape.POOLED_CLASSIFIER = False
    # Features are pooled under a Gaussian of this fraction of a box's side: corners are background.
    dape.POOLING_SIGMA = 0.25

    masks = cfg.MODEL.MASK_DAPE = CfgNode()
    masks.DIM = 256
    # Points a mask, in the losses and in matching.
    masks.NUM_POINTS = 12544
    # Not in the paper: if positive, masks are learned and predicted only within their box,
    # enlarged by this factor, and play no part in matching.
    masks.BOX_SCALE = 0.0

    # adamw or sgd.
    cfg.SOLVER.OPTIMIZER = "adamw"
    # [text, factor] pairs: a parameter whose name holds the text gets that multiple of BASE_LR.
    # The first match counts, and 0 freezes.
    cfg.SOLVER.LR_FACTORS = [["backbone", 0.1], ["sampling_offsets", 0.1]]
    # Each process works through its share of IMS_PER_BATCH in this many forward passes.
    cfg.SOLVER.ACCUMULATION_STEPS = 1

    # Short sides to resize to before the random crop.
    cfg.INPUT.CROP.MIN_SIZES = [400, 500, 600]
    # The image folder of data sets named by a COCO file's path; by default, that file's folder.
    cfg.DATASETS.IMAGES = ""
    # Disk space for a frozen backbone's features; 0 turns the cache off.
    cfg.DATALOADER.FEATURE_CACHE_GB = 20.0
    cfg.TEST.IMS_PER_BATCH = 1
    # Not in the paper: per-class NMS on the detections, for short schedules. 1.0 turns it off.
    cfg.TEST.NMS_THRESH = 1.0
    # In prediction, boxes of two classes that overlap more than this are one object, unless the
    # two are listed here as a pair of names. 1.0 turns it off.
    cfg.TEST.CROSS_CLASS_NMS_THRESH = 0.7
    cfg.TEST.COINCIDING_CLASSES = []
    # Prediction reports detections from this score on. Scoring always takes them all.
    cfg.TEST.SCORE_THRESH = 0.3
    # The long side in pixels of the photos that the model learned from, before any resizing.
    # Prediction cuts far larger images into tiles of this size; 0 stands for INPUT.MAX_SIZE_TEST.
    cfg.TEST.TILE_SIZE = 0

    tiles = cfg.TEST.TILES = CfgNode()
    # Off, or without a TILE_SIZE, tiles count only where they show objects more clearly than the
    # whole image does, by this much in score, or as clearly and this many times as many.
    tiles.ALWAYS = True
    tiles.MIN_GAIN = 0.1
    tiles.MIN_INCREASE = 2.0
    # An image is tiled if its long side exceeds this many tiles.
    tiles.MIN_ACROSS = 2.5
    # Tiles grow until there are no more than this.
    tiles.MAX_COUNT = 48
    # So every object of up to this fraction of a tile is whole in one of them.
    tiles.OVERLAP = 0.25
    # Larger objects are left to tiles this many times the size, and in the end to the whole image.
    tiles.LEVEL_STEP = 3
    # A box that ends within this fraction of a tile from its edge is taken as cut by it.
    tiles.EDGE = 0.015
    # Between tiles: the IoU of a repeated box, and the share of a fragment within its whole.
    tiles.DUPLICATE_IOU = 0.5
    tiles.FRAGMENT_INSIDE = 0.8


def dape_defaults() -> CfgNode:
    cfg = get_cfg()
    add_dape_config(cfg)
    return cfg


def with_classes(cfg: CfgNode, classes: Sequence[str]) -> CfgNode:
    """A copy of the config for a model of these classes."""
    cfg = cfg.clone()
    cfg.defrost()
    if cfg.MODEL.CLASS_NAMES and list(cfg.MODEL.CLASS_NAMES) != list(classes):
        cfg.MODEL.CLASS_IDS = []
    cfg.MODEL.CLASS_NAMES = list(classes)
    cfg.MODEL.NUM_CLASSES = len(classes)
    return cfg
