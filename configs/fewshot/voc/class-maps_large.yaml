_BASE_: ../class-maps_large.yaml
CLASS_MAPS:
  # Each of a sweep's runs scores 4,952 images, in batches.
  FIXED_LIMITS: true
