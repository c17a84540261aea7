#!/usr/bin/env bash
# binaries.sh DIRECTORY: builds this machine's programs of a release into DIRECTORY/OS-ARCH.
# Those are the plugin, and on Linux the three programs of the images.
#
#   BINARIES    a directory with the programs, to take instead of compiling
set -euo pipefail

die() {
  echo "binaries: $*" >&2
  exit 1
}

# take PROFILE PROGRAM...
take() {
  local program from=${BINARIES:-$built/$1}
  for program in "${@:2}"; do
    [[ -f $from/$program ]] || die "$from has no $program"
    install "$from/$program" "$output"
  done
}

[[ $# == 1 ]] || die "say where they go: binaries.sh DIRECTORY"
case $(uname -sm) in
"Linux x86_64") platform=linux-amd64 ;;
"Linux aarch64") platform=linux-arm64 ;;
"Darwin x86_64") platform=darwin-amd64 ;;
"Darwin arm64") platform=darwin-arm64 ;;
*) die "a release has nothing for $(uname -sm): use Linux or macOS, on amd64 or arm64" ;;
esac
output=$1/$platform
mkdir -p "$output"

built=
if [[ ! ${BINARIES:-} ]]; then
  # From the repository, whose .cargo/config.toml makes Linux builds static.
  built=$(
    cd "$(dirname "$0")/../.." || exit
    if [[ $platform == linux-* ]]; then make release; else cargo build --locked --release --package kubectl-slurm; fi >&2 || exit
    cd "${CARGO_TARGET_DIR:-target}/$(rustc --print host-tuple)" && pwd
  ) || die "the build failed"
fi

take release kubectl-slurm kubectl_complete-slurm
if [[ $platform == linux-* ]]; then
  take release k8s-slurm-injector
  take small slurm-shim slurm-agent
fi
"$output/kubectl-slurm" --version
