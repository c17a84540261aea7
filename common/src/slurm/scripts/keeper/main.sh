# shellcheck shell=sh
# The files of this folder are joined into one script, and its argument picks the part to play.

# These signals are meant for the app.
# shellcheck disable=SC2086
trap '' $SIGNALS

case ${1:-batch} in
step) keep_this_node ;;
relay) relay ;;
batch)
  # A pod runs under one grant. From here on a preemption or a lost node must end the job, and be recorded as such.
  timeout -s KILL 2 scontrol update "JobId=$SLURM_JOB_ID" Requeue=0 >/dev/null 2>&1
  if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then keep_every_node; else keep leave_if_idle true; fi
  ;;
esac
