_BASE_: finetune_paper.yaml
MODEL:
  META_ARCHITECTURE: MetaDAPE
ADAPT:
  EPOCHS: 500
  DECAY_AT: 0.6
  LR_FACTORS: [[backbone, 0.1], [sampling_offsets, 0.0], [embedding.weight, 0.0]]
