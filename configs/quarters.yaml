# Training steps decode and score one random quarter of each image. Validation and queries stay whole.
name: quarters
parent: unidense
stages:
  pretrain:
    model:
      init_args:
        quarters: true
  meta: &quarters
    model:
      init_args:
        recipe:
          quarters: true
  test: *quarters
