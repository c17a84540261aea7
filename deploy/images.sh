#!/usr/bin/env bash
# Builds REGISTRY/webhook:TAG, REGISTRY/shim:TAG and REGISTRY/agent:TAG, and pushes them. `make images` runs it.
#
#   REGISTRY    where to push, such as registry.example/slurm-injector; the chart's image.registry
#   TAG         by default the chart's appVersion
#   BUILDER     docker (with buildx), podman or buildah; by default the first that is installed
#   PLATFORMS   by default those of linux/amd64,linux/arm64 that the builder can run
#   BINARIES    a directory with the static binaries, to package instead of compiling; for one platform. slurm-agent may be missing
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

# can_run ARCHITECTURE MACHINE: natively, or by an emulator.
can_run() {
  if [[ $BINARIES ]]; then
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
      echo "images: leaving out linux/${pair%:*}, which needs a source build and a builder that can run it" >&2
    fi
  done
  echo "${found#,}"
}

# publish webhook|shim|agent BINARY
publish() {
  local image=$REGISTRY/$1:$TAG list=localhost/k8s-slurm-injector-$1-$$ context=$repository
  local options=(--platform "$PLATFORMS" --file "$repository/Dockerfile.$1") push_flags
  if [[ $BINARIES ]]; then
    context=$work/$1
    install -D -t "$context" "$BINARIES/$2"
    options+=(--build-arg BINARY=prebuilt)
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
if [[ $BINARIES ]]; then
  [[ $PLATFORMS != *,* ]] || die "BINARIES are for one platform, and PLATFORMS names several"
  [[ -f $BINARIES/k8s-slurm-injector && -f $BINARIES/slurm-shim ]] ||
    die "$BINARIES must hold k8s-slurm-injector and slurm-shim"
fi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

publish webhook k8s-slurm-injector
publish shim slurm-shim
if [[ $BINARIES && ! -f $BINARIES/slurm-agent ]]; then
  echo "images: leaving out the agent, since $BINARIES has no slurm-agent" >&2
else
  publish agent slurm-agent
fi
