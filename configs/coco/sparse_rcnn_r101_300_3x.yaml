_BASE_: sparse_rcnn_r50_300_3x.yaml
MODEL:
  TIMM:
    NAME: resnet101.tv_in1k
