# On top of small.yaml: cut down until all three stages run in minutes on two cores. It shows the pipeline, not its best.
name: demo
data:
  shards: data/demo/shards
  classes: [chair, couch, bed]
  episodes: 2
  val_views: 16
  val_episodes: 1
  max_queries: 48
stages:
  pretrain:
    data:
      batch_size: 2
    trainer:
      max_steps: 12
  meta:
    model:
      init_args:
        recipe:
          batch_size: 4
  test:
    model:
      init_args:
        recipe:
          batch_size: 4
