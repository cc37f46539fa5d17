# Table 4: full fine-tuning of the pretrained weights. As no-moe.yaml, with a stage 1 that changes nothing.
variant: no-stage-1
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
        lr: 0.0
        backbone_lr: 0.0
    trainer:
      max_steps: 1
  test:
    model:
      init_args:
        routers: mean
        recipe:
          router_lr: 0.0
          rest_scale: 0.1
