_BASE_: sparse_rcnn_r50_100_3x.yaml
MODEL:
  TIMM:
    NAME: resnet101.tv_in1k
