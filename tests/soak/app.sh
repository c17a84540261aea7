#!/bin/sh
# app.sh SECONDS polite|stubborn. It holds a kernel lock on each of its GPUs for as long as it has a process, so
# whoever finds a lock taken has caught two holders at one instant.

if [ "$2" = stubborn ]; then trap '' TERM; else trap 'exit 1' TERM; fi
echo "app $POD $(date +%s) $NODE $SLURM_JOB_ID $NVIDIA_VISIBLE_DEVICES" >>/soak/records

# The image has no flock, so this is the node's.
lock() {
  for libraries in /host/lib/*-linux-gnu*; do break; done
  # shellcheck disable=SC2211
  "$libraries"/ld-linux*.so.? --library-path "$libraries" /host/bin/flock --nonblock "$1"
}

descriptor=3
for gpu in $(echo "$NVIDIA_VISIBLE_DEVICES" | tr -c 0-9 ' '); do
  eval "exec $descriptor</soak/$NODE.$gpu"
  lock $descriptor || echo "overlap of pod $POD on $NODE GPU $gpu" >>/soak/records
  descriptor=$((descriptor + 1))
done

sleep "$1" &
wait $!
echo "done $POD" >>/soak/records
