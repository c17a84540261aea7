# shellcheck shell=sh
# Deletes one of a user's associations in its default account. Slurm refuses that even when another stays there, and
# deleting them all to add them again would lose the user's usage, wckeys and coordinator roles. So for a moment the
# default is an account of our own, in which no job can be submitted.

user=$1 cluster=$2 account=$3 partition=$4 kept=$5 aside=$6

on_user() {
  verb=$1
  shift
  sacctmgr --immediate "$verb" user where name="$user" cluster="$cluster" "$@"
}

remove() {
  on_user delete account="$account" partition="${partition:-\"\"}"
}

refusal=$(remove 2>&1) && exit
case $refusal in
*"default account"*) ;;
*) echo "$refusal" && exit 1 ;;
esac

# Slurm would refuse again because of these, and the user's default should not move at every retry.
queue=$(squeue --clusters="$cluster" --all --noheader --account="$account" --format='%u %P %i') || exit
jobs=$(echo "$queue" | awk -v user="$user" -v partition="$partition" -v kept=" $kept " '
  { here = tolower($2) }
  tolower($1) == tolower(user) && (partition ? here == partition : !index(kept, " " here " ")) { print $3 }')
[ -z "$jobs" ] || { echo "Job(s) active: $jobs" && exit 1; }

sacctmgr --immediate add account name="$aside" cluster="$cluster" GrpSubmitJobs=0 >/dev/null
sacctmgr --immediate add user name="$user" cluster="$cluster" account="$aside" >/dev/null
on_user modify set DefaultAccount="$aside" >/dev/null && remove
status=$?
on_user modify set DefaultAccount="$account" >/dev/null &&
  sacctmgr --immediate delete account where name="$aside" >/dev/null
exit $status
