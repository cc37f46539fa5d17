# The paper's recipe, with the support images moved and mirrored in each inner step. The VAE then encodes them anew.
name: jitter
parent: unidense
stages:
  meta: &jitter
    model:
      init_args:
        recipe:
          shift: 0.08
          mirror: true
  test: *jitter
