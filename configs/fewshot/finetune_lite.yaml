_BASE_: ../lite.yaml
ADAPT:
  EPOCHS: 12
  MIN_ITER: 80
  IMS_PER_BATCH: 8
  BASE_LR: 0.0004
  LR_FACTORS: [[pooled_classifier, 4.0], [sampling_offsets, 0.0]]
  RANDOM_FLIP: none
