# Stage 1, the paper's recipe: multi-task pre-training of Stable Diffusion 1.5 as a mixture of experts.
model:
  class_path: unidense_pl.stages.pretrain.MultiTaskPretrainModule
  init_args:
    backbone:
      class_path: unidense_pl.models.unet.MoEUNetBackbone
      init_args:
        source: stable-diffusion-v1-5/stable-diffusion-v1-5
        copies: 3  # 8 heads give 24 attention experts, top 8
        slices: 4  # and the GEGLU 12 experts, top 4
    head:
      class_path: unidense_pl.models.heads.VAEDecoderHead
    lr: 1.0e-4
    warmup: 0.1  # 5 epochs of 50
    information_weight: 1.0e-3
data:
  batch_size: 16
  micro_batch: 16
trainer:
  max_epochs: 50
  val_check_interval: 5000
  strategy: ddp
  precision: bf16-mixed
