#!/usr/bin/env bash
# Builds REGISTRY/webhook:TAG, REGISTRY/shim:TAG and REGISTRY/agent:TAG, and pushes them. `make images` runs it.
#
#   REGISTRY    where to push, such as registry.example/slurm-injector; the chart's image.registry
#   TAG         by default the chart's appVersion
#   BUILDER     docker (with buildx), podman or buildah; by default the first that is installed
#   PLATFORMS   by default those of linux/amd64,linux/arm64 that the builder can run
#   BINARIES    a directory with the static binaries, to package instead of compiling.
#               For several platforms it holds such directories, named linux-amd64 and linux-arm64
#   PUSH_FLAGS  for podman's or buildah's push, such as --tls-verify=false
set -euo pipefail

die() {
  echo "images: $*" >&2
  exit 1
}

first_installed() {
  local program
  for program; do command -v "$program" >/dev/null && echo "$program" && return; done
  return 1
}

has_platform_folders() { [[ $BINARIES && (-d $BINARIES/linux-amd64 || -d $BINARIES/linux-arm64) ]]; }

# Whether BINARIES has this program for every platform.
has_binary() {
  local folder
  for folder in "${folders[@]}"; do [[ -f $BINARIES/$folder/$1 ]] || return; done
}

# can_run ARCHITECTURE MACHINE: natively, or by an emulator.
can_run() {
  if has_platform_folders; then
    [[ -d $BINARIES/linux-$1 ]]
  elif [[ $BINARIES ]]; then
    [[ $(uname -m) == "$1" || $(uname -m) == "$2" ]]
  elif [[ $BUILDER == docker ]]; then
    [[ $(docker buildx inspect --bootstrap) == *"linux/$1"* ]]
  else
    [[ $(uname -m) == "$1" || $(uname -m) == "$2" || -e /proc/sys/fs/binfmt_misc/qemu-$2 ]]
  fi
}

possible_platforms() {
  local pair found=
  for pair in amd64:x86_64 arm64:aarch64; do
    if can_run "${pair%:*}" "${pair#*:}"; then
      found+=,linux/${pair%:*}
    else
      echo "images: leaving out linux/${pair%:*}, which needs its binaries, or a source build and a builder that can run it" >&2
    fi
  done
  echo "${found#,}"
}

# publish webhook|shim|agent BINARY
publish() {
  local image=$REGISTRY/$1:$TAG list=localhost/k8s-slurm-injector-$1-$$ context=$repository
  local options=(--platform "$PLATFORMS" --file "$repository/Dockerfile.$1") push_flags folder
  if [[ $BINARIES ]]; then
    context=$work/$1
    for folder in "${folders[@]}"; do install -D "$BINARIES/$folder/$2" "$context/$folder/$2"; done
    options+=(--build-arg "BINARY=$stage")
  fi
  if [[ $BUILDER == docker ]]; then
    docker buildx build "${options[@]}" --tag "$image" --push "$context"
  else
    read -ra push_flags <<<"${PUSH_FLAGS:-}"
    # A list of a new name, because a build adds to one that exists.
    "$BUILDER" build "${options[@]}" --manifest "$list" "$context"
    "$BUILDER" manifest push --all --rm "${push_flags[@]}" "$list" "docker://$image"
  fi
  echo "images: pushed $image for $PLATFORMS"
}

repository=$(cd "$(dirname "$0")/.." && pwd)
[[ ${REGISTRY:-} ]] || die "say where to push: make images REGISTRY=registry.example/slurm-injector"
REGISTRY=${REGISTRY%/}
BINARIES=${BINARIES:-}
TAG=${TAG:-$(sed -n 's/^appVersion: //p' "$repository/deploy/chart/Chart.yaml")}
[[ ${BUILDER:-} ]] || BUILDER=$(first_installed docker podman buildah) || die "install docker, podman or buildah"
command -v "$BUILDER" >/dev/null || die "$BUILDER is not installed"
PLATFORMS=${PLATFORMS:-$(possible_platforms)}
[[ $PLATFORMS ]] || die "$BUILDER can build for neither linux/amd64 nor linux/arm64: check that it works, or set PLATFORMS"
stage=prebuilt folders=(.)
if has_platform_folders; then
  stage=platforms
  IFS=, read -ra folders <<<"${PLATFORMS//\//-}"
elif [[ $BINARIES && $PLATFORMS == *,* ]]; then
  die "PLATFORMS names several, so $BINARIES must hold the directories linux-amd64 and linux-arm64"
fi
if [[ $BINARIES ]] && ! { has_binary k8s-slurm-injector && has_binary slurm-shim && has_binary slurm-agent; }; then
  die "$BINARIES must hold k8s-slurm-injector, slurm-shim and slurm-agent for $PLATFORMS"
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

publish webhook k8s-slurm-injector
publish shim slurm-shim
publish agent slurm-agent
