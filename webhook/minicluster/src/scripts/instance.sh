#!/bin/sh
# What rank 0 does in the Flux instance: its initial program, unless the cluster is interactive.

# shellcheck source=SCRIPTDIR/prelude.sh
. /minicluster/files/prelude.sh

if [ "$flux_queue_policy" ] && ! flux module list | grep -q fluxion-qmanager; then
  echo "minicluster: flux.scheduler.queuePolicy needs flux-sched in the image. Add it, or remove the field" >&2
  exit 1
fi
if [ "$flux_simple" ] && flux module list | grep -q fluxion-qmanager; then
  flux module remove sched-fluxion-qmanager && flux module remove sched-fluxion-resource && flux module load sched-simple || exit
fi
: >$run/started

submit_each_line() {
  number=0
  while IFS= read -r line; do
    case $line in '' | '#'*) continue ;; esac
    output=
    [ -z "$logs" ] || output="--output=\"\$logs/job-$number.out\" --error=\"\$logs/job-$number.err\""
    eval "$prefix flux submit --quiet $output $flux_flags $line" </dev/null || return
    number=$((number + 1))
  done <<LINES
$command
LINES
}

# Shows the output of the jobs since $1, and fails if one of them does. An archive may hold older ones.
watch_jobs() {
  set -- flux watch --all --count=0 --since="$1"
  if [ "$quiet_but_for_post" ]; then "$@" >/dev/null 2>&1; else "$@"; fi
}

work() {
  began=$(date '+%Y-%m-%d %H:%M:%S')
  case $flux_way in
  submit) eval "$prefix $flux_submit $flux_shape $flux_flags \"\$shell\" -c \"\$command\"" ;;
  launcher) "$shell" $files/command.sh ;;
  batch) submit_each_line && watch_jobs "$began" ;;
  raw) "$shell" $files/command.sh && watch_jobs "$began" ;;
  esac
}

if [ "$retries" ]; then retried work; else work; fi
