# A very small DAPE, trained from scratch on 128-pixel images. It downloads nothing.
_BASE_: base.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  TIMM:
    NAME: resnet10t
    PRETRAINED: false
    FREEZE_NORM: false
    OUT_INDICES: [2, 3]
    KWARGS:
      stem_width: 16
      channels: [32, 48, 64, 64]
  DAPE:
    HIDDEN_DIM: 64
    FFN_DIM: 128
    NUM_HEADS: 2
    NUM_LEVELS: 2
    ENCODER_LAYERS: 1
    DECODER_LAYERS: 2
    NUM_QUERIES: 20
    ANCHOR_SIZE: 0.2
    DENOISING_QUERIES: 6
INPUT:
  MIN_SIZE_TRAIN: [128]
  MAX_SIZE_TRAIN: 192
  MIN_SIZE_TEST: 128
  MAX_SIZE_TEST: 192
  CROP:
    ENABLED: false
DATALOADER:
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.002
  LR_FACTORS: [[sampling_offsets, 0.1]]
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 700
  CHECKPOINT_PERIOD: 200
TEST:
  IMS_PER_BATCH: 16
  DETECTIONS_PER_IMAGE: 30
