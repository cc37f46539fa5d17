# The least work that takes the full-size network through all three stages, to check an installation.
name: smoke
data:
  size: 64
  batch_size: 1
  episodes: 1
  episodes_per_update: 1
  shots: 1
  queries: 1
  classes: [chair]
  val_views: 1
  val_episodes: 1
  max_queries: 1
trainer:
  devices: 1
stages:
  pretrain:
    trainer:
      max_steps: 1
  meta:
    model:
      init_args:
        recipe:
          steps: 1
  test:
    model:
      init_args:
        recipe:
          steps: 1
