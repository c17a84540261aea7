# shellcheck shell=sh
# shellcheck disable=SC2154 # $nonce comes from queue.sh.
# What the site's login asks about other users and their jobs. Nothing here changes anything.

# Prints nothing for a user whom the host does not know.
describe_user() {
  uid=$(id -u -- "$1" 2>/dev/null) || return 0
  echo "Uid=$uid SiteUid=$(id -u) Name=$(id -un -- "$1")"
  sed -nE 's/^UID_MIN[[:space:]]+/UidMin=/p' /etc/login.defs 2>/dev/null || true
}

# list_terms JOB FIELD...: a nonce, and each field followed by it, since the job's owner can put any text in some.
list_terms() {
  make_nonce
  job=$1 fields=
  shift
  for field; do fields=$fields${fields:+,}$field:$nonce\|; done
  echo "$nonce"
  print_rows --jobs="$job"
}

# list_history SECONDS TEXT COUNT FIELDS USER...: a nonce, then the last rows that hold the text, with it between fields.
list_history() {
  make_nonce
  seconds=$1 text=$2 count=$3 fields=$4 users=
  shift 4
  # sacct fails for a user who has been deleted.
  for user; do
    id -- "$user" >/dev/null 2>&1 && users=$users${users:+,}$user
  done
  echo "$nonce"
  # The rows are never all in memory, so the exit status travels with them.
  {
    timeout 60 sacct --user="${users:-$1}" --starttime="now-${seconds}seconds" --allocations --noheader --parsable2 \
      --delimiter="$nonce|" --format="$fields" 2>&1
    echo "sacct-exit-$nonce $?"
  } | grep -aF -e "$text" -e sacct -e 'accounting storage' | tail -n "$count"
}
