# After uniboost-small.yaml: a few dozen COCO photographs, split by coco.sh.
name: coco
fold: coco-0
data:
  root: .
  sets:
    segments:
      kind: segments
      images: ../shared/data/coco/segments/images
      labels: ../shared/data/coco/segments/labels
      names: ../shared/data/coco/segments/classes.json
      subset: data/coco/{split}.txt
    captions:
      kind: captions
      images: ../shared/data/coco/captions/images
      labels: ../shared/data/coco/captions/captions.json
      subset: data/coco/{split}.txt
trainer:
  max_steps: 300
