_BASE_: finetune_lite.yaml
MODEL:
  META_ARCHITECTURE: MetaDAPE
META:
  WAYS: 10
  MAX_SHOTS: 5
SOLVER:
  # The probe stays zero until the shots train it.
  LR_FACTORS: [[pooled_classifier, 0.0], [sampling_offsets, 0.1]]
