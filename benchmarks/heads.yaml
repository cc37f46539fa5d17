# On top of small.yaml and demo.yaml: both heads at equal steps, cut down until the VAE decoder runs on two cores.
data:
  shards: data/heads/shards
  size: 64
  episodes: 1
trainer:
  limit_val_batches: 0
stages:
  pretrain:
    trainer:
      max_steps: 30
  meta:
    model:
      init_args:
        lr: 2.0e-4
        recipe: &still
          router_lr: 1.0e-4
          shift: 0.0
          mirror: false
  test:
    model:
      init_args:
        recipe: *still
        compare_without_checkpoint: false
