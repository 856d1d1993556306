_BASE_: ../coco/sparse_rcnn_r101_300_3x.yaml
SOLVER:
  # 36 epochs of about 15,000 images, the size of a VOC 2007+2012 base set.
  STEPS: [26250, 31250]
  MAX_ITER: 33750
  ACCUMULATION_STEPS: 4
  CHECKPOINT_PERIOD: 1000
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
ADAPT:
  EPOCHS: 0
  MIN_ITER: 20000
  DECAY_AT: 0.4
  # The ResNet is frozen up to res4.
  LR_FACTORS: [[trunk.layer4, 1.0], [trunk., 0.0]]
