# The same pipeline for a laptop: pretrained DINOv2-S with the sharp head, at 112 pixels.
name: small
data:
  size: 112
  batch_size: 4
  episodes: 8
  episodes_per_update: 1
  val_views: 64
  val_episodes: 8
trainer:
  strategy: auto
  devices: 1
stages:
  pretrain:
    model:
      init_args:
        backbone:
          class_path: unidense_pl.models.vit.MoEViTBackbone
          init_args:
            source: vit_small_patch14_dinov2.lvd142m
        head:
          class_path: unidense_pl.models.sharp_head.SharpHead
        lr: 2.0e-3
        backbone_lr: 4.0e-6  # with 2.0e-5 here and 2.0e-3 for the routers, 60 steps ruined DINOv2's features
        router_lr: 2.0e-4
    trainer:
      max_steps: 60  # and before them 3,000 for the head
      val_check_interval: 100
      log_every_n_steps: 5
  meta:
    model:
      init_args:
        lr: 2.0e-5  # at 2.0e-4, one episode a step made the routers wander and lose segmentation
        recipe: &recipe
          router_lr: 3.0e-4
          shift: 0.08  # as in jitter.yaml
          mirror: true
    trainer:
      val_check_interval: 50
  test:
    model:
      init_args:
        recipe: *recipe
        compare_without_checkpoint: true
