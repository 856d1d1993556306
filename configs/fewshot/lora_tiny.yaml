_BASE_: finetune_tiny.yaml
LORA:
  RANK: 8
  ALPHA: 16.0
ADAPT:
  BASE_LR: 0.003
  LR_FACTORS: [[class_head, 4.0]]
