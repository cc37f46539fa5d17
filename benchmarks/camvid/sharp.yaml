# On top of overlay.yaml: the sharp head, which takes most of the time that the first two stages had.
name: camvid-sharp
data:
  episodes: 4
  val_episodes: 1
  val_views: 16
  draws: 2
stages:
  pretrain:
    model:
      init_args:
        head:
          class_path: unidense_pl.models.sharp_head.SharpHead
    trainer:
      max_steps: 40
