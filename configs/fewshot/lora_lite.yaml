_BASE_: finetune_lite.yaml
LORA:
  RANK: 8
  ALPHA: 16.0
ADAPT:
  BASE_LR: 0.0032
  LR_FACTORS: [[pooled_classifier, 0.5]]
