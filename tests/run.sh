#!/usr/bin/env bash
# `make test`, or with `long`, `make test-long`. The lab is up, and the product installed.
# Tests that break things need a lab alone and mostly wait, so more labs are booted for the run.
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
'') labs=5 which=() ;;
# Some of these fill the processors. The tests that need a Flux are ignored too, and are not meant.
long) labs=2 which=(--ignored --skip flux) ;;
*) echo "usage: $0 [long]" >&2 && exit 2 ;;
esac

export LAB=${LAB:-/var/tmp/k8s-slurm-injector-lab}
more=()
for number in $(seq 2 "${LABS:-$labs}"); do more+=("$LAB-$number"); done
logs=$(mktemp -d)
trap 'for lab in "${more[@]}"; do LAB=$lab tests/lab/lab down & done; wait; rm -rf "$logs"' EXIT

# All is built first, since the commands below would wait for each other's builds.
cargo test --locked --workspace --test e2e --no-run
[[ ${1:-} ]] || cargo test --locked --workspace --tests --no-run

boots=()
for lab in "${more[@]}"; do
  { LAB=$lab tests/lab/lab up && LAB=$lab tests/lab/lab install; } >"$logs/boot-${#boots[@]}" 2>&1 &
  boots+=($!)
done
status=0
for i in "${!boots[@]}"; do wait "${boots[i]}" || { status=$? && cat "$logs/boot-$i"; }; done
((status == 0)) || exit $status

# These need processor time and no lab, so they get by on what the labs leave.
{ [[ ${1:-} ]] || nice -n 19 cargo test --locked --workspace --tests --no-fail-fast; } >"$logs/others" 2>&1 &
others=$!

rm -f "$LAB/log/test-times.log"
# A thread for each test, since the harness can give a free lab only to one that has begun.
MORE_LABS=$(IFS=: && echo "${more[*]}") \
  cargo test --locked --workspace --test e2e -- --test-threads 1000 "${which[@]}" | tee "$logs/e2e" || status=$?
wait $others || status=$?
cat "$logs/others"
# Said again, since a long log is often cut to its end.
grep -h -A 8 'panicked at' "$logs/e2e" "$logs/others" | cut -c -2000 || true
exit $status
