# On top of small.yaml: the ablations on rendered rooms, for two cores. The light head leaves more to the experts.
name: study
data:
  shards: data/study/shards
  classes: [chair, couch, bed]
  episodes: 200
  val_episodes: 4
stages:
  pretrain:
    data:
      batch_size: 2
    model:
      init_args:
        head:
          class_path: unidense_pl.models.heads.LightHead
    trainer:
      max_steps: 1000
      val_check_interval: 500
  meta:
    model:
      init_args:
        recipe:
          steps: 10
          batch_size: 2
          readout_lr: 1.0e-3
    trainer:
      val_check_interval: 200
  test:
    data:
      draws: 3
      max_queries: 100
    model:
      init_args:
        recipe:
          batch_size: 5
          rest_scale: 0.0  # so that a gain over the head alone is the routers'
        compare_without_checkpoint: false
