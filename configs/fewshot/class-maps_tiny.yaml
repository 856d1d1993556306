# For the demo: the lite recipe on a small transformer with random weights. It downloads nothing.
_BASE_: class-maps_lite.yaml
MODEL:
  TIMM:
    NAME: test_vit
    PRETRAINED: false
  DAPE:
    HIDDEN_DIM: 32
    FFN_DIM: 64
    NUM_HEADS: 1
CLASS_MAPS:
  STEM_DIM: 16
  CLUSTERS: 64
  # Clusters of random features hold only what the base images show.
  CLUSTER_WEIGHT: 0.0
INPUT:
  MIN_SIZE_TRAIN: [256]
  MAX_SIZE_TRAIN: 256
  MIN_SIZE_TEST: 256
  MAX_SIZE_TEST: 256
SOLVER:
  MAX_ITER: 700
ADAPT:
  MOSAIC_MEGAPIXELS: 0.5
