# The CoCo loss in large-scale training.
_BASE_: sparse_rcnn_r101_300_3x.yaml
MODEL:
  META_ARCHITECTURE: CoCoRCNN
COCO_RCNN:
  CLASS_ENCODINGS: false
  FALLING_COST: true
