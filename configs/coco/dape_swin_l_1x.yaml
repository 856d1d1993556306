_BASE_: dape_r50_1x.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0
  TIMM:
    NAME: swin_large_patch4_window12_384.ms_in22k
    KWARGS:
      # Any image size, with shifted windows in every stage.
      strict_img_size: false
      always_partition: true
      drop_path_rate: 0.2
