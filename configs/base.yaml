# What every DAPE config shares. Unless a config says otherwise, the model is the paper's R50 one;
# dape_d2/config/defaults.py lists its keys.
VERSION: 2
SEED: 0
MODEL:
  META_ARCHITECTURE: DAPE
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: TimmBackbone
    FREEZE_AT: 2
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [480, 512, 544, 576, 608, 640, 672, 704, 736, 768, 800]
  CROP:
    ENABLED: true
    TYPE: absolute_range
    SIZE: [384, 600]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.0002
  AMP:
    ENABLED: true
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: full_model
    CLIP_VALUE: 0.1
TEST:
  DETECTIONS_PER_IMAGE: 300
