# `dape adapt` on a few boxes of things that the base model's images show: only filters are trained.
# fewshot/own_data/settings.py adds the images' size, and the numbers of queries and detections.
_BASE_: general.yaml
META:
  TEST_WAYS: 10
TEST:
  # Near the best F1 on most domains. Validation data gives a model its own.
  SCORE_THRESH: 0.5
SOLVER:
  CHECKPOINT_PERIOD: 50
ADAPT:
  # A class of the user's is learned afresh, whatever its name.
  KEEP_KNOWN: false
  MOSAIC_MEGAPIXELS: 6.0
