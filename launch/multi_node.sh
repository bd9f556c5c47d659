#!/usr/bin/env bash
# Runs a medvlfm command on every machine in a hostfile (see launch/hostfile). The first one leads.
#   With passwordless ssh, pdsh and bash as the login shell, on the first machine only:
#     HOSTFILE=hosts launch/multi_node.sh train pclmed --data SHARDS --out RUN
#   Without ssh, on each machine, with its position in the hostfile:
#     HOSTFILE=hosts NODE_RANK=0 launch/multi_node.sh train pclmed --data SHARDS --out RUN
set -euo pipefail

: "${HOSTFILE:?Set HOSTFILE to a file like launch/hostfile.}"
# `deepspeed` would take a missing hostfile for a wish to run on this machine alone.
first_host=$(awk '$1 !~ /^#/ && NF { print $1; exit }' "$HOSTFILE")
options=(--hostfile "$HOSTFILE" --master_addr "${MASTER_ADDR:-$first_host}" --master_port "${MASTER_PORT:-29500}")

if [[ -n "${NODE_RANK:-}" ]]; then
  exec deepspeed "${options[@]}" --no_ssh --node_rank "$NODE_RANK" --module medvlfm "$@"
fi

# DeepSpeed hands arguments to the remote shell unquoted, and mangles any quoting that holds a space or a %.
quoted() {
  if [[ "$1" =~ ^[[:alnum:]_./=:,@+-]+$ ]]; then
    printf %s "$1"
  else
    printf "\$'%s'" "$(printf %s "$1" | od -An -v -tx1 | tr -d '\n' | sed 's/ /\\x/g')"
  fi
}
arguments=()
for argument; do arguments+=("$(quoted "$argument")"); done

if [[ -z "${DS_ENV_FILE:-}" && ! -e .deepspeed_env && ! -e ~/.deepspeed_env ]]; then
  # ssh starts with an empty environment, and DeepSpeed passes on only its own variables and this file's.
  # They appear in the process list, so no token or key goes in.
  file=$(mktemp)
  for name in PATH HF_HOME HF_HUB_CACHE HF_HUB_OFFLINE AWS_PROFILE AWS_ENDPOINT_URL AWS_DEFAULT_REGION \
    "${!MEDVLFM_@}" "${!GLOO_@}" "${!OMP_@}"; do
    if [[ -v "$name" ]]; then echo "$name=${!name}"; fi
  done >"$file"
  exec {kept}<"$file"
  rm "$file"
  export DS_ENV_FILE=/proc/self/fd/$kept
fi
exec deepspeed "${options[@]}" --force_multi --module medvlfm "${arguments[@]}"
