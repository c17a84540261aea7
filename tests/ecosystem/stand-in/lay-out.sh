#!/usr/bin/env bash
# lay-out.sh DIRECTORY: the files of the image that stands in for every recipe's. It runs on a host of the lab.
set -euo pipefail
here=${0%/*} root=$1/root

rm -rf "$root"
install -D -t "$root/usr/bin" "$here"/{app,answer}.sh
# KubeRay's commands need the real bash.
install -D /usr/bin/bash "$root/bin/bash"
for library in $(ldd /usr/bin/bash | grep -o '/[^ ]*'); do install -D "$library" "$root$library"; done
# busybox's shell would run its own nslookup, and not ours.
ln -s /bin/bash "$root/usr/bin/sh"
mkdir "$root/usr/sbin"
for name in bin/{app,jupyterhub-singleuser,mpirun,nslookup,python,ray,torchrun,vllm} sbin/sshd; do
  ln -s /usr/bin/app.sh "$root/usr/$name"
done
