# The network of Relation-DETR's ResNet-50 checkpoints.
_BASE_: baseline_r50_1x.yaml
MODEL:
  DAPE:
    POSITION_ENCODER: relation
