# Bias tuning, as in VTM, under the mean of the base tasks' routers.
variant: biases
branch: test
stages:
  test:
    model:
      init_args:
        routers: mean
        recipe:
          router_lr: 0.0
          rest: biases
          rest_scale: 10.0
