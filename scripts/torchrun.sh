#!/usr/bin/env bash
# One fold, all three stages, under torchrun. Run it on every node, each with its own NODE_RANK:
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 scripts/torchrun.sh --fold 1 --data.shards /data/shards
#
# Its arguments go to every stage. The runs folder must be on a file system that all nodes share.
# After an interruption, run it again: finished stages are skipped and the current one resumes.
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=600  # time to save after SIGTERM; torchrun's own 30 s is too short for 12 GB
nodes=${NODES:-1}
devices=${DEVICES:-$(nvidia-smi --list-gpus | wc -l)}

stage() {
  torchrun --nnodes "$nodes" --nproc-per-node "$devices" --node-rank "${NODE_RANK:-0}" \
    --master-addr "${MASTER_ADDR:-127.0.0.1}" --master-port "$port" \
    -m unidense_pl "$@" --trainer.strategy ddp --trainer.num_nodes "$nodes" --trainer.devices "$devices"
  # A port for each stage, so that a node that is early cannot join the stage before.
  port=$((port + 1))
}

port=${MASTER_PORT:-29500}
stage fit --config pretrain.yaml "$@"
stage fit --config meta.yaml "$@"
stage test "$@"
