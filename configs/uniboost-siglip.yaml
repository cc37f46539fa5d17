# After uniboost.yaml, and any uniboost-small.yaml: start from what `segment` knows with no checkpoint.
name: uniboost-siglip
model:
  init_args:
    image_encoder: &siglip google/siglip2-base-patch16-224
    text_encoder: *siglip
    image_lr: 0.0
data:
  size: 224
