# `dape adapt` on other kinds of image, or on many boxes: the whole head is trained.
_BASE_: in-domain.yaml
CLASS_MAPS:
  # The tokens tell less of such objects, and the refiner is trained on them.
  DECODER_ERROR: 0.8
ADAPT:
  OWN_SPACE: true
  MOSAIC_MEGAPIXELS: 10.0
  MOSAIC_TURNS: 0.7
  ITER_PER_BOX: 0
  EPOCHS: 4
  MIN_ITER: 250
  MAX_ITER: 0
  IMS_PER_BATCH: 2
  WAYS: 3
  BASE_LR: 0.0006
  LR_FACTORS: [[refiner.filters, 20.0], [filters, 4.0], [refiner, 2.0]]
