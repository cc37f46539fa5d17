#!/usr/bin/env bash
# UniBoost on the COCO photographs of ../shared/data/coco. Every fourth is held out.
set -euo pipefail
mkdir -p data/coco
basename -a ../shared/data/coco/*/images/* | sort -u |
  awk '{ print > (NR % 4 ? "data/coco/train.txt" : "data/coco/val.txt") }'
for command in fit test; do
  unidense-pl $command --config uniboost.yaml --config uniboost-small.yaml --config benchmarks/coco.yaml
done
