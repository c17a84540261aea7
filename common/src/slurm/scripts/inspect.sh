# shellcheck shell=sh
# What `kubectl slurm` wants to know. Nothing here changes anything.

# Everyone's jobs that hold nodes: a nonce, then rows that carry it.
list_holders() {
  nonce=x$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
  rows=$(
    SQUEUE_FORMAT2="JobID:$nonce|,UserName:|,EndTime:|,NodeList:|,Name:|" \
      squeue --local --noheader --all --states=CONFIGURING,RUNNING,COMPLETING
  ) && printf '%s\n%s\n' "$nonce" "$rows"
}

# Only scontrol tells which devices a job has. Most of what it prints stays behind.
list_devices() {
  jobs=$(scontrol --all --details show job) || return
  printf '%s\n' "$jobs" | sed -nE 's/^(JobId=[0-9]+).*/\1/p; /^ +Nodes=.*IDX:/p'
}

list_missing() {
  for program; do
    command -v "$program" >/dev/null || echo "$program"
  done
}
