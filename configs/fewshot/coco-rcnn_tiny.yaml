_BASE_: sparse-rcnn_tiny.yaml
ADAPT:
  META_ARCHITECTURE: CoCoRCNN
COCO_RCNN:
  # Random features, so that nothing is downloaded.
  ENCODER: test_resnet
  ENCODER_PRETRAINED: false
  PROJECTION_DIM: 32
