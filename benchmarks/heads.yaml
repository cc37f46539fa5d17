# On top of small.yaml and demo.yaml: the heads at equal steps, cut down until the VAE decoder runs on two cores.
data:
  shards: data/heads/shards
  size: 64
  episodes: 1
  val_views: 32
stages:
  pretrain:
    data:
      batch_size: 1
    trainer:
      max_steps: 400
      val_check_interval: 400
  meta:
    trainer:
      limit_val_batches: 0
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
