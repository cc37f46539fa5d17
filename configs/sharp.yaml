# The sharp head in place of the paper's VAE decoder. Later stages take it from the checkpoint.
name: sharp
stages:
  pretrain:
    model:
      init_args:
        head:
          class_path: unidense_pl.models.sharp_head.SharpHead
