_BASE_: ../finetune_paper.yaml
SOLVER:
  # 25 epochs of about 100,000 images, with the drop after 20.
  STEPS: [125000]
  MAX_ITER: 156250
