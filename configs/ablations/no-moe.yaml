# Table 4: full fine-tuning after a stage 1 with no MoE. One copy of each piece, under still routers, is the dense layer.
variant: no-moe
branch: pretrain
stages:
  pretrain:
    model:
      init_args:
        backbone:
          init_args:
            copies: 1
        router_lr: 0.0
        router_noise: false
  test:
    model:
      init_args:
        routers: mean
        recipe:
          router_lr: 0.0
          rest_scale: 0.1
