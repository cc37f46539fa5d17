# Table 3: new routers in place of stage 2's.
variant: random-routers
branch: test
stages:
  test:
    model:
      init_args:
        routers: random
