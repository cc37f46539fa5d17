# For long runs on a GPU: compiled blocks, and inner steps as CUDA graphs. `make gpu-check` says whether it pays on yours.
model:
  init_args:
    compile: true
