_BASE_: finetune_paper.yaml
ADAPT:
  BASE_LR: 0.0002
  LR_FACTORS: []
