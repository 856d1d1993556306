# The general model, as `dape pretrain` saves it. The two files beside this one train it.
_BASE_: ../fewshot/class-maps_lite.yaml
CLASS_MAPS:
  GEOMETRY: true
  REFINER: true
