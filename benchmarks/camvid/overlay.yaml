# On top of small.yaml: CamVid, with three draws of the ten shots.
name: camvid
data:
  shards: data/camvid/shards
  val_views: 16
  val_episodes: 1
  draws: 3
