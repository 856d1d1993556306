# `dape pretrain`, second stage: the whole head, on small tasks.
_BASE_: general.yaml
MODEL:
  DAPE:
    NUM_QUERIES: 24
CLASS_MAPS:
  TRAINING_CROPS: 12
INPUT:
  # Small images show more scenes, and more small objects, for the backbone's time.
  MIN_SIZE_TRAIN: [294]
  MAX_SIZE_TRAIN: 392
META:
  WAYS: 2
SOLVER:
  IMS_PER_BATCH: 4
  ACCUMULATION_STEPS: 2
  BASE_LR: 0.0012
  LR_FACTORS: [[filters, 0.0], [refiner.cues, 1.0], [refiner, 0.4]]
  MAX_ITER: 4500
  CHECKPOINT_PERIOD: 250
