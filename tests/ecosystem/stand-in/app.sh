#!/bin/sh
# Stands in for each program that a recipe runs, as far as its controller can tell.
# It prints what it was given, and works until a test makes /tmp/end.

serve() { for port; do nc -ll -p "$port" -e /usr/bin/answer.sh & done; }

# work [COMMAND...]: fails as soon as the command does.
work() {
  trap 'exit 143' TERM
  echo "started job=$SLURM_JOB_ID rank=$RANK world=$WORLD_SIZE gpus=$NVIDIA_VISIBLE_DEVICES"
  until [ -e /tmp/end ]; do
    "${@:-true}" || exit 1
    sleep 1
  done
}

answers() { timeout 10 wget -q -O /dev/null "http://$1"; }

workers_answer() {
  while read -r host _; do answers "$host:2222" || return; done <"${OMPI_MCA_orte_default_hostfile:?}"
}

case ${0##*/}:$1:$2 in
# KubeRay's submitter asks Python whether the head is up.
python:*) answers "${RAY_DASHBOARD_ADDRESS:?}" ;;
ray:health-check:*) answers "$3" ;;
ray:job:logs) until wget -q -O - "$4/api/jobs/it" | grep SUCCEEDED; do sleep 1; done ;;
ray:job:*) ;;
# The head outlives its job.
ray:start:*) serve 6379 8265 52365 && work && while sleep 1; do :; done ;;
# The training operator's init container waits for the master's short name, which busybox does not complete.
nslookup:*) busybox nslookup -type=a "$1.$(awk '/^search/ { print $2 }' /etc/resolv.conf)" ;;
jupyterhub-singleuser:*) serve 8888 && work ;;
vllm:*) serve 8000 && work ;;
sshd:*) serve 2222 && work ;;
mpirun:*) workers_answer && work workers_answer ;;
*) work ;;
esac
