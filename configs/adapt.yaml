# `dape adapt`. fewshot/own_data/settings.py adds the images' size, the queries and the steps.
_BASE_: fewshot/meta-dape_lite.yaml
META:
  TEST_WAYS: 10
DATALOADER:
  ASPECT_RATIO_GROUPING: true
SOLVER:
  CHECKPOINT_PERIOD: 100000
ADAPT:
  # The images may be unlike the base model's, so everything is trained.
  KEEP_KNOWN: false
  SPACE_SHARE: 0.5
  ITER_PER_BOX: 0
  EPOCHS: 4
  MAX_ITER: 0
  IMS_PER_BATCH: 2
  WAYS: 3
  BASE_LR: 0.0008
  LR_FACTORS: [[filters, 3.0]]
TEST:
  DETECTIONS_PER_IMAGE: 300
