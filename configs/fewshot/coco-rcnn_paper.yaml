_BASE_: sparse-rcnn_paper.yaml
ADAPT:
  META_ARCHITECTURE: CoCoRCNN
