# The lite recipe on DINOv2-B, with a third more tokens along each side.
_BASE_: class-maps_lite.yaml
MODEL:
  TIMM:
    NAME: vit_base_patch14_dinov2.lvd142m
INPUT:
  MIN_SIZE_TRAIN: [448]
  MAX_SIZE_TRAIN: 602
  MIN_SIZE_TEST: 448
  MAX_SIZE_TEST: 602
DATALOADER:
  # VOC 2007's features take 20 GB.
  FEATURE_CACHE_GB: 30.0
ADAPT:
  MOSAIC_MEGAPIXELS: 5.4
