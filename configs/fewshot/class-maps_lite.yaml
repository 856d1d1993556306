# The backbone and the images' size are those of the other lite methods.
_BASE_: ../lite.yaml
MODEL:
  META_ARCHITECTURE: ClassMaps
  DAPE:
    HIDDEN_DIM: 64
    FFN_DIM: 128
    NUM_HEADS: 2
    NUM_LEVELS: 2
    DECODER_LAYERS: 2
    # For each class.
    NUM_QUERIES: 12
    POSITION_ENCODER: none
META:
  WAYS: 3
  MAX_SHOTS: 10
DATALOADER:
  SAMPLER_TRAIN: RepeatFactorTrainingSampler
  REPEAT_THRESHOLD: 0.5
SOLVER:
  BASE_LR: 0.002
  # Base training learns nothing for a particular class.
  LR_FACTORS: [[filters, 0.0]]
  WEIGHT_DECAY: 0.05
  WARMUP_ITERS: 60
  MAX_ITER: 6000
  CLIP_GRADIENTS:
    CLIP_VALUE: 1.0
ADAPT:
  KEEP_KNOWN: true
  MOSAIC_MEGAPIXELS: 3.0
  EPOCHS: 0
  ITER_PER_BOX: 3
  MIN_ITER: 40
  MAX_ITER: 400
  IMS_PER_BATCH: 4
  BASE_LR: 0.0025
  # Only the new classes' filters.
  LR_FACTORS: [[filters, 1.0], ["", 0.0]]
  RANDOM_FLIP: none
TEST:
  NMS_THRESH: 0.45
  SCORE_THRESH: 0.45
  IMS_PER_BATCH: 16
