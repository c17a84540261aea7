#!/usr/bin/env bash
# Fetches the programs under test into LAB_CACHE, once, and puts them where the lab's pods can mount them.
#
#   bookworm, trixie    Debian root file systems with Open MPI 4 and 5, and mpi4py
#   torch               PyTorch for the CPU, Lightning and Ray

# shellcheck source-path=SCRIPTDIR
set -euo pipefail

. "$(dirname "$0")/../lab/lib/common.sh"

SHARED=${LAB:-/var/tmp/k8s-slurm-injector-lab}/frameworks
CACHE=$(readlink -m "${LAB_CACHE:-/var/cache/k8s-slurm-injector-lab}")/frameworks

fetch_debian() {
  has debootstrap || die "install debootstrap, which fetches Debian's Open MPI"
  # The namespaces end any mount or daemon that a package's scripts leave.
  quietly unshare --mount --pid --fork --kill-child --mount-proc \
    debootstrap --variant=minbase --include=openmpi-bin,python3-mpi4py "$1" "$CACHE/$1"
  rm -f "$CACHE/$1"/var/cache/apt/archives/*.deb
  # Pods mount this /etc read-only, and the kubelet mounts its own files over these.
  touch "$CACHE/$1"/etc/{hosts,hostname,resolv.conf}
}

fetch_torch() {
  has micromamba || die "install micromamba, which fetches PyTorch, Lightning and Ray"
  quietly micromamba create -y -p "$CACHE/$1" --override-channels -c conda-forge \
    python=3.12 'pytorch=2.*=cpu_generic*' 'lightning=2.*' 'ray-core=2.*'
}

# once FUNCTION NAME
once() {
  [[ ! -e $CACHE/$2.done ]] || return 0
  say "fetching $CACHE/$2: once, a few minutes"
  rm -rf --one-file-system "${CACHE:?}/$2"
  "$1" "$2" 8<&-
  touch "$CACHE/$2.done"
}

"$(dirname "$0")/../lab/lab" status >/dev/null || die "the lab is down: run 'make lab'"
mkdir -p "$CACHE"
exec 8<"$CACHE"
flock 8
# A cache from before Ray was among them.
[[ -e $CACHE/torch/bin/ray ]] || rm -f "$CACHE/torch.done"
once fetch_torch torch
once fetch_debian trixie
once fetch_debian bookworm

# The lab's hosts do not see LAB_CACHE. Hard links cost nothing, but cannot cross file systems.
rm -rf --one-file-system "$SHARED"
cp -al "$CACHE" "$SHARED" 2>/dev/null || cp -aT "$CACHE" "$SHARED"
