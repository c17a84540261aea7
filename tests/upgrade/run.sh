#!/usr/bin/env bash
# `make test-upgrade`: builds the released commit, and upgrades from it to the checkout in a fresh lab for each way.
set -euo pipefail
cd "$(dirname "$0")/../.."

release=af555cb
# The lab sees only the repository, and the tests look here.
released=target/released
programs=(k8s-slurm-injector slurm-shim kubectl-slurm)
debug=$(rustc --print host-tuple)/debug
export LAB=${LAB:-/var/tmp/k8s-slurm-injector-lab}-upgrade
work=$(mktemp -d)
trap 'tests/lab/lab down; rm -rf "$work"' EXIT

if [[ ! -e $released/$release ]]; then
  git archive $release | tar -x -C "$work"
  # In a directory of its own, since cargo could take the checkout's newer output for up to date.
  (cd "$work" && CARGO_TARGET_DIR=target cargo build --locked --workspace --bins)
  rm -rf $released
  install -D -t $released/bin "${programs[@]/#/$work/target/$debug/}"
  cp -r "$work"/{deploy,Dockerfile.*} $released
  touch $released/$release
fi

cargo test --locked --workspace --test upgrade --no-run
programs+=(slurm-agent)
install -D -t "$work/next" "${programs[@]/#/${CARGO_TARGET_DIR:-target}/$debug/}"

for way in manifests helm; do
  tests/lab/lab down
  tests/lab/lab up
  for image in webhook shim; do
    tests/lab/lab image "lab.local/released/$image:0" "$released/Dockerfile.$image" $released/bin --build-arg BINARY=prebuilt
    tests/lab/lab image "lab.local/next/$image:0" "Dockerfile.$image" "$work/next" --build-arg BINARY=prebuilt
  done
  tests/lab/lab image lab.local/next/agent:0 Dockerfile.agent "$work/next" --build-arg BINARY=prebuilt
  cargo test --locked --workspace --test upgrade -- "by_$way"
done
