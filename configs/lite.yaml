# A small DAPE on a frozen DINOv2-S, trainable on a laptop.
_BASE_: base.yaml
MODEL:
  BACKBONE:
    NAME: FrozenViT
  TIMM:
    NAME: vit_small_patch14_dinov2.lvd142m
    OUT_INDICES: [-1]
  DAPE:
    HIDDEN_DIM: 128
    FFN_DIM: 384
    NUM_HEADS: 4
    NUM_LEVELS: 3
    ENCODER_LAYERS: 1
    DECODER_LAYERS: 3
    NUM_QUERIES: 60
    ANCHOR_SIZE: 0.15
    DENOISING_QUERIES: 20
    POOLED_CLASSIFIER: true
INPUT:
  # One view an image, the same as in testing: each further one costs a pass of the backbone.
  MIN_SIZE_TRAIN: [336]
  MAX_SIZE_TRAIN: 448
  MIN_SIZE_TEST: 336
  MAX_SIZE_TEST: 448
  RANDOM_FLIP: none
  CROP:
    ENABLED: false
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.0008
  LR_FACTORS: [[sampling_offsets, 0.1]]
  WEIGHT_DECAY: 0.1
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 200
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 500
TEST:
  IMS_PER_BATCH: 8
  DETECTIONS_PER_IMAGE: 100
  NMS_THRESH: 0.5
