#!/usr/bin/env bash
# Runs a medvlfm command on every machine in a hostfile (see launch/hostfile). The first one leads.
#   With passwordless ssh and pdsh, on the first machine only:
#     HOSTFILE=hosts launch/multi_node.sh train pclmed --data SHARDS --out RUN
#   Without ssh, on each machine, with its position in the hostfile:
#     HOSTFILE=hosts NODE_RANK=0 launch/multi_node.sh train pclmed --data SHARDS --out RUN
set -euo pipefail

: "${HOSTFILE:?Set HOSTFILE to a file like launch/hostfile.}"
# `deepspeed` would take a missing hostfile for a wish to run on this machine alone.
first_host=$(awk '$1 !~ /^#/ && NF { print $1; exit }' "$HOSTFILE")
options=(--hostfile "$HOSTFILE" --master_addr "${MASTER_ADDR:-$first_host}" --master_port "${MASTER_PORT:-29500}")

if [[ -n "${NODE_RANK:-}" ]]; then
  options+=(--no_ssh --node_rank "$NODE_RANK")
elif [[ -z "${DS_ENV_FILE:-}" && ! -e .deepspeed_env && ! -e ~/.deepspeed_env ]]; then
  # ssh starts with an empty environment, and DeepSpeed passes on only its own variables and this file's.
  # They appear in the process list, so no token or key goes in.
  DS_ENV_FILE=$(mktemp)
  export DS_ENV_FILE
  env | grep -E '^(PATH|HF_HOME|HF_HUB_(CACHE|OFFLINE)|MEDVLFM_\w+|GLOO_\w+|OMP_\w+|AWS_(PROFILE|ENDPOINT_URL|DEFAULT_REGION))=' >"$DS_ENV_FILE"
  exec {keep}<"$DS_ENV_FILE"
  rm "$DS_ENV_FILE"
  DS_ENV_FILE=/proc/self/fd/$keep
fi
exec deepspeed "${options[@]}" --module medvlfm "$@"
