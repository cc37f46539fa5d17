# After uniboost.yaml, for a laptop: frozen encoders and a narrow neck, at 128 pixels.
name: uniboost-small
model:
  init_args:
    width: 128
    fusion_depth: 2
    lr: 1.0e-3
    image_lr: 0.0
data:
  size: 128
  batch_size: 8
  val_images: 32
trainer:
  max_steps: 3000
  val_check_interval: 1000
  strategy: auto
  devices: 1
