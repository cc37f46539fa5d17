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
  test:
    model:
      init_args:
        compare_without_checkpoint: false
