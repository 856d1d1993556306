_BASE_: ../base.yaml
DATASETS:
  TRAIN: [coco_2017_train]
  TEST: [coco_2017_val]
SOLVER:
  # 12 epochs of 117,266 images, with the drop after 10.
  STEPS: [73300]
  MAX_ITER: 87960
