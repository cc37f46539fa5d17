# LoRA on the backbone's linear layers and experts, under the mean of the base tasks' routers. It needs peft.
variant: lora
branch: test
stages:
  test:
    model:
      init_args:
        routers: mean
        recipe:
          router_lr: 0.0
          rest: lora
          rest_scale: 3.0
