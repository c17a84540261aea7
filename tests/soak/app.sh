#!/bin/sh
# app.sh SECONDS polite|stubborn. It records its start, each second of its life, and its end.

if [ "$2" = stubborn ]; then trap '' TERM; else trap 'exit 1' TERM; fi
cd /soak || exit
# shellcheck source=tests/soak/locks.sh
. ./locks.sh

# The image has no flock, so this is the node's.
flock() {
  for libraries in /host/lib/*-linux-gnu*; do break; done
  # shellcheck disable=SC2211
  "$libraries"/ld-linux*.so.? --library-path "$libraries" /host/bin/flock "$@"
}

now=$(date +%s) || exit
end=$((now + $1))
echo "app $POD $now $NODE ${SLURM_JOB_ID:-none} ${NVIDIA_VISIBLE_DEVICES:-none}" >>records
lock_gpus "$POD" "$NODE" "$NVIDIA_VISIBLE_DEVICES"

while [ "$now" -lt "$end" ]; do
  sleep 1 &
  wait $!
  now=$(date +%s) || exit
  echo "alive $POD $now" >>ticks
done
echo "done $POD" >>records
