# shellcheck shell=sh
# What the webhook wants to know of everyone's jobs, and of the login host. Nothing here changes anything.

# Everyone's jobs that hold nodes.
list_holders() {
  list_rows 'UserName:|,EndTime:|,NodeList:|,Name:|' --states=CONFIGURING,RUNNING,COMPLETING
}

# Only scontrol tells which devices a job has. Most of what it prints stays behind.
list_devices() {
  jobs=$(scontrol --all --details show job) || return
  printf '%s\n' "$jobs" | sed -nE 's/^(JobId=[0-9]+).*/\1/p; /^ +Nodes=.*(IDX|shard):/p'
}

list_missing() {
  for program; do
    command -v "$program" >/dev/null || echo "$program"
  done
}

# Where anyone's jobs wait for nodes: each different pair of partitions and required nodes, once.
list_rivals() {
  rows=$(list_rows 'Partition:|,ReqNodes:|,Reason:|' --states=PENDING) || return
  printf '%s\n' "$rows" | sed -nE 's/^[^|]*\|([^|]*\|[^|]*)\|(None|Priority|Resources|Nodes required.*|ReqNodeNotAvail.*)\|$/\1/p' | sort -u
}
