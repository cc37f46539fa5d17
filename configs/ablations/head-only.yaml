# Table 2: only the readout is tuned, under the mean of the base tasks' routers.
variant: head-only
branch: test
stages:
  test:
    model:
      init_args:
        routers: mean
        recipe:
          router_lr: 0.0
          rest_scale: 0.0
