# CamVid's eleven classes, each a task, in the data set's own splits. Id 11 is unlabelled.
name: CamVid
images: ../../data/camvid/raw/CamVid/{split}
labels: ../../data/camvid/raw/CamVid/{split}annot
ignore: 11
tasks:
  sky: {classes: [0]}
  building: {classes: [1]}
  pole: {classes: [2]}
  road: {classes: [3]}
  pavement: {classes: [4]}
  tree: {classes: [5]}
  sign: {classes: [6]}
  fence: {classes: [7]}
  car: {classes: [8]}
  pedestrian: {classes: [9]}
  bicyclist: {classes: [10]}
folds: [[tree, car, sign], [building, pavement, pedestrian]]
