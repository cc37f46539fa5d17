# The paper's recipe on a 24 GB GPU: two images a pass, and activation checkpointing. The results are the same.
model:
  init_args:
    recompute: true
data:
  micro_batch: 2
