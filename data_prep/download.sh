#!/usr/bin/env bash
# Downloads the ten kinds of file that the benchmark needs, for the buildings of Taskonomy-tiny.
#
#   data_prep/download.sh RAW --name "Your Name" --email you@example.org --agree_all
#
# --agree_all accepts Taskonomy's licence in your name; leave it out to be shown the terms and asked.
set -euo pipefail
raw=${1:?usage: download.sh RAW --name NAME --email EMAIL [--agree_all]}
shift
omnitools.download rgb segment_semantic normal depth_euclidean depth_zbuffer edge_occlusion \
  keypoints2d keypoints3d reshading principal_curvature \
  --components taskonomy --subset tiny --dest "$raw" --dest_compressed "${raw%/}-tars" "$@"
