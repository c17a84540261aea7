#!/bin/sh
# Configures and runs this pod's Flux broker.

# shellcheck source=SCRIPTDIR/prelude.sh
. /minicluster/files/prelude.sh

if ! command -v flux >/dev/null; then
  echo "minicluster: runFlux needs flux on the image's PATH. Use an image that has Flux, or bring a view with flux.container" >&2
  exit 127
fi

# Flux is to hand out what Slurm granted, and not all that it can see of the node.
resources() {
  printf '[resource]\nnoverify = true\n[[resource.config]]\nhosts = "%s"\n' "$flux_hosts"
  echo "cores = \"$cores\""
  [ -z "$gpus" ] || echo "gpus = \"$gpus\""
}

# The first $1 ids, as an idset.
first() {
  if [ "$1" -gt 1 ]; then echo "0-$(($1 - 1))"; else echo 0; fi
}

configuration() {
  case $lead in
  *:*) ipv6=true lead="[$lead]" ;;
  *) ipv6=false ;;
  esac
  case $flux_lead in '['*) ipv6=true ;; esac
  # In a deeper tree a broker's parent need not be rank 0.
  [ -z "$flux_topology" ] || lead=%h
  cat <<TOML
[bootstrap]
curve_cert = "$run/flux/curve.cert"
enable_ipv6 = $ipv6
default_bind = "tcp://*:8050"
default_connect = "tcp://${flux_lead:-$lead:8050}"
hosts = [{ host = "$flux_hosts" }]
TOML
  resources
  [ -z "$flux_queue_policy" ] || printf '[sched-fluxion-qmanager]\nqueue-policy = "%s"\n' "$flux_queue_policy"
}

# What a brokerConfig, or a tool that starts followers, expects beside the view.
lay_out_as_the_operator() (
  mkdir -p "$flux_mount/config" && cd "$flux_mount/config" || exit
  mkdir -p curve etc/flux/config etc/flux/system run/flux var/lib/flux || exit
  (umask 077 && cat $files/curve.cert >curve/curve.cert)
  cat "$config" >etc/flux/config/broker.toml
  echo "$flux_hosts" >etc/flux/system/hostlist
  # It starts a program, and only a configuration of the user's reads the file.
  [ ! -e $files/broker.toml ] || flux R encode --hosts="$flux_hosts" --cores="$cores" ${gpus:+--gpus="$gpus"} >etc/flux/system/R
)

cores=${SLURM_CPUS_ON_NODE:-1} gpus=
[ "$cores" -ge "$flux_slots" ] || cores=$flux_slots
cores=$(first "$cores")
[ "${SLURM_GPUS_ON_NODE:-0}" = 0 ] || gpus=$(first "$SLURM_GPUS_ON_NODE")
lead=$(cat $run/lead) || exit
mkdir -p $run/flux/state || exit
# Flux insists that no one else can read it.
(umask 077 && cat $files/curve.cert >$run/flux/curve.cert) || exit
config=$files/broker.toml
if [ ! -e $config ]; then
  config=$run/flux/broker.toml
  configuration >$config || exit
fi
[ -z "$flux_mount" ] || lay_out_as_the_operator || exit

if [ "$flux_own_socket" ]; then socket=-Srundir=${flux_socket%/*}; else socket=-Slocal-uri=local://$flux_socket; fi
set -- -o,--config-path=$config "$socket" "-Sbroker.quorum=$flux_quorum" \
  "-Stbon.connect_timeout=$flux_connect_timeout" "-Slog-stderr-level=$flux_log_level" -Slog-stderr-mode=local
[ -z "$flux_zeromq" ] || set -- "$@" -Stbon.zmqdebug=1
[ -z "$flux_topology" ] || set -- "$@" "-Stbon.topo=$flux_topology"
[ -z "$flux_wrap" ] || set -- "$@" "--wrap=$flux_wrap"
# From the one a broker would infer an enclosing instance, and from the other that it can run squeue.
unset FLUX_URI SLURM_JOB_ID
# Without it Flux takes /bin/bash for granted.
export SHELL="${SHELL:-$shell}"

if [ "$MINICLUSTER_RANK" != 0 ] || [ "$flux_lead" ]; then
  until flux start "$@"; do
    status=$?
    [ "$flux_retry" ] || exit $status
    echo "minicluster: the broker exited with $status, and starts again in 5 s" >&2
    sleep 5
  done
  exit
fi

if [ "$flux_archive" ]; then
  [ ! -d "$flux_archive" ] || flux_archive=$flux_archive/flux-archive.tar.gz
  [ ! -e "$flux_archive" ] || set -- "$@" "-Scontent.restore=$flux_archive"
  set -- "$@" "-Scontent.dump=$flux_archive"
fi
set -- "$@" -Sstatedir=$run/flux/state
[ "$flux_stay" ] || exec flux start "$@" "$shell" $files/instance.sh

# With an initial program, `flux shutdown` would count as a failure.
(
  export FLUX_URI="local://$flux_socket"
  until [ -S "$flux_socket" ] && flux uptime 2>/dev/null | grep -qw run; do sleep 1; done
  "$shell" $files/instance.sh
  [ -e $run/started ] || flux shutdown
) &
exec flux start "$@" -Sbroker.rc2_none
