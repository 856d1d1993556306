_BASE_: ../tiny.yaml
ADAPT:
  EPOCHS: 15
  MIN_ITER: 100
  IMS_PER_BATCH: 8
  BASE_LR: 0.0005
  LR_FACTORS: [[class_head, 20.0], [sampling_offsets, 0.0]]
