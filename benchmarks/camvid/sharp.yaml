name: camvid-sharp
data:
  episodes: 8
  val_episodes: 1
  val_views: 16
  draws: 3
stages:
  pretrain:
    model:
      init_args:
        head:
          class_path: unidense_pl.models.sharp_head.SharpHead
    trainer:
      max_steps: 60
