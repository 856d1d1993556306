_BASE_: ../lite.yaml
ADAPT:
  EPOCHS: 8
  MIN_ITER: 80
  IMS_PER_BATCH: 8
  BASE_LR: 0.0002
  LR_FACTORS: [[class_head, 20.0], [sampling_offsets, 0.0]]
  RANDOM_FLIP: none
