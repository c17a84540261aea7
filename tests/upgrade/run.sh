#!/usr/bin/env bash
# `make test-upgrade`: runs each test of this directory in an empty lab of its own, all at once.

# shellcheck source-path=SCRIPTDIR
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/upgrade/common.sh

release=77a9da5
declare -A versions=([by_manifests]="$release next" [by_helm]="$release next" [stored]=next)
prefix=${LAB:-/var/tmp/k8s-slurm-injector-lab}-upgrade
logs=$(mktemp -d)
trap 'for test in "${!versions[@]}"; do LAB=$prefix-$test tests/lab/lab down & done; wait; rm -rf "$logs"' EXIT

keep next . "${CARGO_TARGET_DIR:-target}"
build_commit $release
tests=$(cargo test --locked --workspace --test upgrade --no-run --message-format json-render-diagnostics |
  sed -n 's/.*"executable":"\([^"]*\/deps\/upgrade-[^"]*\)".*/\1/p')

declare -A runs
for test in "${!versions[@]}"; do
  (
    export LAB=$prefix-$test
    tests/lab/lab down
    tests/lab/lab up
    for version in ${versions[$test]}; do load_images "$version"; done
    "$tests" "$test"
  ) >"$logs/$test" 2>&1 &
  runs[$test]=$!
done

status=0
for test in "${!runs[@]}"; do
  wait "${runs[$test]}" || status=$?
  cat "$logs/$test"
  grep -q '^running 1 test$' "$logs/$test" || { echo "$test: no test ran" >&2 && status=1; }
done
exit $status
