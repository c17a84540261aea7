#!/bin/sh
# Process 1 of a wrapped container: the user's hooks around the user's command. $1 is the container's name.

files=/minicluster/files
export MINICLUSTER_CONTAINER="$1"
# shellcheck source=SCRIPTDIR/prelude.sh
. $files/prelude.sh

# Hooks are often written for bash. This script is POSIX sh, so it runs in either.
if [ -z "${BASH_VERSION:-}" ] && [ "$shell" != /bin/sh ]; then exec "$shell" "$0" "$@"; fi

# Runs in this shell, so that the command sees what a hook exports and where it goes.
hook() {
  [ "$2" ] || return 0
  if [ "$strict" ]; then
    trap 'echo "minicluster: commands.$hook_name failed, and logging.strict is set" >&2' EXIT
    set -e
  fi
  hook_name=$1
  if [ "$quiet" ]; then eval "$2" >/dev/null; else eval "$2"; fi
  set +e
  trap - EXIT
}

# Sets status. A shell handles a signal only while it waits, so the shim runs in the background.
supervise() {
  "$shim" minicluster "$@" &
  child=$!
  trap 'stopping=1; kill "$child" 2>/dev/null' TERM INT
  while :; do
    stopping_before=$stopping
    wait $child
    status=$?
    # A wait that the first signal cut short says nothing of the child.
    [ "$stopping" != "$stopping_before" ] || break
  done
  trap 'exit $stopped' TERM INT
}

# shellcheck source=/dev/null
[ -z "$flux_view" ] || . "$flux_mount/flux-path.sh"
[ -z "$flux_mount" ] || export fluxsocket="local://$flux_socket"
# A user that the image does not know gets "/", where tools cannot write.
[ -z "$flux_mount" ] || [ -w "${HOME:-/}" ] || export HOME=$run

stopping=
# With this code a worker asks the Job for a replacement.
if [ "${MINICLUSTER_RANK:-0}" = 0 ]; then stopped=143; else stopped=75; fi
trap 'exit $stopped' TERM INT
hook init "$hook_init"
if [ "$logs" ]; then
  mkdir -p "$logs" || exit
  MINICLUSTER_LOG=$logs/$HOSTNAME.$MINICLUSTER_CONTAINER.log
  export MINICLUSTER_LOG FLUX_OUTPUT_DIR="$logs"
fi
hook pre "$hook_pre"
case ${MINICLUSTER_RANK:-} in
'') ;;
0) hook brokerPre "$hook_broker_pre" ;;
*) hook workerPre "$hook_worker_pre" ;;
esac
hook servicePre "$hook_service_pre"

if [ "$wait_for_flux" ]; then
  until [ -S "$flux_socket" ]; do sleep 1; done
fi

if [ "$role" = flux ]; then
  supervise member "$shell" $files/broker.sh
elif [ "$role" = beside ]; then
  supervise run "$shell" $files/command.sh
elif [ -z "$command" ] || { [ "$role" = launcher ] && [ "$MINICLUSTER_RANK" != 0 ]; }; then
  supervise member
else
  supervise member "$shell" $files/command.sh
fi
result=$status
[ -z "$quiet_but_for_post" ] || quiet=
hook post "$hook_post"

# The kubelet would restart this container, and its work is done.
if [ "$role" = beside ] && [ "$result" = 0 ] && [ -z "$stopping" ]; then supervise run; fi
exit "$result"
