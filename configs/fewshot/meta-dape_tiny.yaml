_BASE_: finetune_tiny.yaml
MODEL:
  META_ARCHITECTURE: MetaDAPE
META:
  MAX_SHOTS: 5
ADAPT:
  LR_FACTORS: [[sampling_offsets, 0.0]]
