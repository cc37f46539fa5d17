# Stage 3, the paper's recipe: 30 steps on 10 shots of each unseen task. `unidense-pl test` always starts from this file.
model:
  class_path: unidense_pl.stages.finetune.RouterFinetuneModule
  init_args:
    recipe:
      steps: 30
      batch_size: 10
      router_lr: 1.0e-3
      readout_lr: 1.0e-4
      rest_scale: 0.01
data:
  shots: 10
trainer:
  strategy: ddp
  precision: bf16-mixed
