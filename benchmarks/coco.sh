#!/usr/bin/env bash
# UniBoost on the COCO photographs of ../shared/data/coco, before and after fine-tuning. Every fourth is held out.
set -euo pipefail
mkdir -p data/coco
basename -a ../shared/data/coco/*/images/* | sort -u |
  awk '{ print > (NR % 4 ? "data/coco/train.txt" : "data/coco/val.txt") }'
run=(--config uniboost.yaml --config uniboost-small.yaml --config uniboost-siglip.yaml --config benchmarks/coco.yaml)
unidense-pl fit "${run[@]}" --name coco-start --model.lr 0 --trainer.max_steps 1
unidense-pl test "${run[@]}" --name coco-start
unidense-pl fit "${run[@]}"
unidense-pl test "${run[@]}"
