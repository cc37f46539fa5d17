#!/usr/bin/env bash
# Scores of the light head and of the paper's, with the real VAE decoder, on DINOv2-S and rendered rooms.
set -euo pipefail
unidense-pl render --out data/heads/raw --views 400 --held-out 120 --size 64
unidense-pl prepare data/heads/raw --out data/heads/shards --size 64

compare() {
  local run=(--config small.yaml --config demo.yaml --config "$(dirname "$0")/heads.yaml" --name "heads-$1")
  unidense-pl fit --config pretrain.yaml "${run[@]}" "${@:2}"
  unidense-pl fit --config meta.yaml "${run[@]}"
  unidense-pl test "${run[@]}"
}

compare light --model.head unidense_pl.models.heads.LightHead
compare vae --model.head unidense_pl.models.heads.VAEDecoderHead --model.head.vae stabilityai/sd-vae-ft-mse
