# Three tasks for the stages. Paths start at this file, and labels are anything that `adapt` reads.
images: photos                   # for the tasks that name none
tasks:
  figure: {labels: masks}        # all classes of a mask
  vehicles:
    labels: ids
    classes: {car: 8, bicycle: 10}    # some of a mask's classes, each against the rest
    ignore: 11
  depth:
    images: indoors/{split}/rgb  # its own images, in its own train, val and test
    labels: indoors/{split}/depth
    kind: values
    ignore: 0
folds: [[figure], [depth]]       # held out in turn
