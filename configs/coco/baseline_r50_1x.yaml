# The first row of the paper's Table 4.
_BASE_: dape_r50_1x.yaml
MODEL:
  DAPE:
    SQS: false
    POSITION_ENCODER: none
    ONE_TO_MANY: false
