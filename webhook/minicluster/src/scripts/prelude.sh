# shellcheck shell=sh disable=SC2034
# What every script starts with: the container's settings, which the controller wrote, over these defaults.

files=/minicluster/files
run=/minicluster/run
shim=$run/slurm-shim
flux_socket=$run/flux/local
shell=$(command -v bash) || shell=/bin/sh
# Only bash sets it by itself.
[ "${HOSTNAME:-}" ] || read -r HOSTNAME </proc/sys/kernel/hostname

role='' command='' prefix='' logs='' wait_for_flux='' strict='' quiet='' quiet_but_for_post='' debug='' retries=''
hook_init='' hook_pre='' hook_broker_pre='' hook_worker_pre='' hook_service_pre='' hook_post=''
flux_hosts='' flux_slots='' flux_quorum='' flux_way='' flux_shape='' flux_flags='' flux_submit='' flux_wrap=''
flux_log_level='' flux_connect_timeout='' flux_zeromq='' flux_queue_policy='' flux_archive='' flux_retry='' flux_stay=''
flux_mount='' flux_view='' flux_python_path='' flux_simple='' flux_lead='' flux_topology='' flux_own_socket=''

# shellcheck source=/dev/null
. "$files/$MINICLUSTER_CONTAINER.settings"
[ -z "$debug" ] || set -x
[ -z "$flux_mount" ] || flux_socket=$flux_mount/config/run/flux/local

# Runs a command, and again after each failure for as long as backoffLimit allows.
retried() {
  trap 'retries=0' TERM INT
  until "$@"; do
    failure=$?
    [ "${retries:-0}" -gt 0 ] || return $failure
    retries=$((retries - 1))
    echo "minicluster: the command exited with $failure, and runs again in 5 s" >&2
    sleep 5 || return $failure
  done
}
