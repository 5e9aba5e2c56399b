seed_everything: 0
data:
  path: runs/lightning/shapes  # written by `make demo`
  size: 128
  batch_size: 8
  cache: true
model:
  model: {name: fcos_tiny, num_classes: 4, size: 128}  # the arguments of build_detector
  lr: 0.002
trainer:
  max_epochs: 4
  default_root_dir: runs/cli
  callbacks:
    - class_path: lit_collate.BatchValidator
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: val_map, mode: max}
