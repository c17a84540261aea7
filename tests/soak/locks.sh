# shellcheck shell=sh
# Apps and batch jobs hold a kernel lock on each of their GPUs for as long as they have a process. Whoever finds a
# lock taken has caught two holders at one instant.

# lock_gpus WHO NODE GPUS
lock_gpus() {
  descriptor=3
  for gpu in $(echo "$3" | tr -c 0-9 ' '); do
    eval "exec $descriptor<$2.$gpu"
    flock --nonblock $descriptor
    status=$?
    # It was killed or could not run, which tells nothing of the lock.
    [ $status -le 1 ] || exit $status
    if [ $status = 1 ]; then
      read -r holder <"$2.$gpu"
      echo "overlap $1 $(date +%s) $2 $gpu ${holder:-unknown}" >>records
      if flock --timeout 0.5 $descriptor; then echo "brief $1 $gpu" >>records; else flock $descriptor; fi
    fi
    echo "$1" >"$2.$gpu"
    descriptor=$((descriptor + 1))
  done
}
