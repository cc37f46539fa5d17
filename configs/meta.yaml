# Stage 2, the paper's recipe: meta-routers and the task encoder, by first-order MAML.
model:
  class_path: unidense_pl.stages.meta.MetaRouterModule
  init_args:
    lr: 5.0e-4
    recipe:
      steps: 30
      batch_size: 10
      router_lr: 1.0e-3
      readout_lr: 1.0e-4
data:
  episodes: 3000
  episodes_per_update: 8  # the same result on 1 to 8 GPUs
  shots: 10
  queries: 4
trainer:
  max_epochs: 1
  val_check_interval: 25
  log_every_n_steps: 1
  strategy: ddp
  precision: bf16-mixed
