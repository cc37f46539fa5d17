# On top of small.yaml: a head that is first distilled from the training images, with no labels, and then frozen.
name: sharp
stages:
  pretrain:
    model:
      init_args:
        head:
          class_path: unidense_pl.models.sharp_head.SharpHead
