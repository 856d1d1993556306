_BASE_: ../sparse-rcnn_paper.yaml
SOLVER:
  # Sparse R-CNN's own 3x schedule.
  STEPS: [210000, 250000]
  MAX_ITER: 270000
