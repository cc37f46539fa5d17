# On top of small.yaml: CamVid, cut down so that both folds run within an hour on two cores.
name: camvid
data:
  shards: data/camvid/shards
  episodes: 32
  val_episodes: 4
stages:
  pretrain:
    trainer:
      max_steps: 400
