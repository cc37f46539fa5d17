# After uniboost-small.yaml and uniboost-siglip.yaml: a few dozen COCO photographs, split by coco.sh.
name: coco
fold: coco-0
data:
  root: .
  batch_size: 4
  sets:
    segments:
      kind: segments
      images: ../shared/data/coco/segments/images
      labels: ../shared/data/coco/segments/labels
      names: ../shared/data/coco/segments/classes.json
      subset: data/coco/{split}.txt
trainer:
  max_steps: 120
