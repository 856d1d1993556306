# `dape pretrain`, first stage: the refiner alone, on pixels.
_BASE_: general.yaml
CLASS_MAPS:
  TRAINING_CROPS: 12
DATALOADER:
  SAMPLER_TRAIN: TrainingSampler
  ASPECT_RATIO_GROUPING: false
  FEATURE_CACHE_GB: 0.0
  NUM_WORKERS: 0
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 0.003
  LR_FACTORS: [[refiner.filters, 0.0], [refiner.cues, 0.0], [refiner, 1.0], ["", 0.0]]
  WEIGHT_DECAY: 0.03
  CHECKPOINT_PERIOD: 250
