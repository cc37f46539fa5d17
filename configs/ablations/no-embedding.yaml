# Table 3: meta-routers without the task embedding.
variant: no-embedding
branch: meta
stages:
  meta:
    model:
      init_args:
        conditioned: false
