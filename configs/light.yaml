# The light head in place of the paper's VAE decoder. Later stages take it from the checkpoint.
name: light
stages:
  pretrain:
    model:
      init_args:
        head:
          class_path: unidense_pl.models.heads.LightHead
