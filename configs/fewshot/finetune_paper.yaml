_BASE_: ../base.yaml
SOLVER:
  # 25 epochs of about 15,000 images, the size of a VOC 2007+2012 base set, with the drop after 20.
  STEPS: [18750]
  MAX_ITER: 23440
  # Two images a pass, so that a batch of 16 fits on one GPU.
  ACCUMULATION_STEPS: 8
  CHECKPOINT_PERIOD: 1000
