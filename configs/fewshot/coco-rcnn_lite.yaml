_BASE_: sparse-rcnn_lite.yaml
ADAPT:
  META_ARCHITECTURE: CoCoRCNN
COCO_RCNN:
  ENCODER: resnet18.a1_in1k
