#!/usr/bin/env bash
# Scores of the light head and of the paper's, whole and in quarters, with the real VAE decoder, on DINOv2-S and
# rendered rooms.
set -euo pipefail
unidense-pl render --out data/heads/raw --views 400 --held-out 120 --size 64
unidense-pl prepare data/heads/raw --out data/heads/shards --size 64

score() {
  local name=$1 head=$2
  local run=(--config small.yaml --config demo.yaml --config "$(dirname "$0")/heads.yaml" "${@:3}" --name "heads-$name")
  # shellcheck disable=SC2086
  unidense-pl fit --config pretrain.yaml "${run[@]}" --model.head unidense_pl.models.heads.$head
  unidense-pl fit --config meta.yaml "${run[@]}"
  unidense-pl test "${run[@]}"
}

decoder="VAEDecoderHead --model.head.vae stabilityai/sd-vae-ft-mse"
score light LightHead
score whole "$decoder"
score quarters "$decoder" --config quarters.yaml
