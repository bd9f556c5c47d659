#!/usr/bin/env bash
# Runs a medvlfm command with one rank for each visible GPU, or with RANKS of them.
#   launch/single_node.sh train small --data SHARDS --out RUN
#   RANKS=2 launch/single_node.sh evaluate RUN --data SHARDS
set -euo pipefail

if [[ -n "${RANKS:-}" && -n "${CUDA_VISIBLE_DEVICES:-}" ]]; then
  # `deepspeed --num_gpus` would count from GPU 0, whichever GPUs this job was given.
  CUDA_VISIBLE_DEVICES=$(cut -d, -f "1-$RANKS" <<<"$CUDA_VISIBLE_DEVICES")
  unset RANKS
fi
exec deepspeed ${RANKS:+--num_gpus "$RANKS"} --master_port "${MASTER_PORT:-29500}" --module medvlfm "$@"
