#!/usr/bin/env bash
# Runs every test. Tests that break things take turns and mostly wait, so about half of them get a second lab.
set -euo pipefail
cd "$(dirname "$0")/.."

second=${LAB:-/var/tmp/k8s-slurm-injector-lab}-second
# None that makes many pods, since the first lab begins with its busiest tests.
modules=(outages:: operations:: chart:: as_installed:: crashes:: rules::guard:: certificates:: runtimes:: plugin::doctor:: busy_slurm::
  manifests:: fake_slurm:: agent::faults:: saving:: renewal::)
log=$(mktemp)
trap 'LAB=$second tests/lab/lab down; rm -f "$log" "$log.quick"' EXIT

# All is built first, since the commands below would wait for each other's builds.
cargo test --locked --workspace --test e2e --no-run
cargo test --locked --workspace --tests --no-run
(
  export LAB=$second
  tests/lab/lab up
  tests/lab/lab install
  cargo test --locked --workspace --test e2e -- "${modules[@]}"
) >"$log" 2>&1 &
second_lab=$!
# These need processor time and no lab, so they get by on what the labs leave.
nice -n 19 cargo test --locked --workspace --tests --no-fail-fast >"$log.quick" 2>&1 &
quick=$!

status=0
cargo test --locked --workspace --test e2e -- "${modules[@]/#/--skip=}" || status=$?
wait $second_lab || status=$?
wait $quick || status=$?
cat "$log" "$log.quick"
exit $status
