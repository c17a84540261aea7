# shellcheck shell=sh
# What `kubectl slurm` wants to know. Nothing here changes anything.

# Everyone's jobs that hold nodes.
list_holders() {
  list_rows 'UserName:|,EndTime:|,NodeList:|,Name:|' --states=CONFIGURING,RUNNING,COMPLETING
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
