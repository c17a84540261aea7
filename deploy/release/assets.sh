#!/usr/bin/env bash
# assets.sh BINARIES OUTPUT: makes the files of a release from what binaries.sh left in BINARIES. They are the packaged
# chart, an archive of the plugin for each platform, the krew manifest slurm.yaml, and SHA256SUMS. It publishes nothing.
#
#   REGISTRY      where images.sh pushes the images; it becomes the chart's image.registry
#   RELEASE_TAG   v and the chart's version
#   HOMEPAGE      the repository's URL; the files will be under HOMEPAGE/releases/download/RELEASE_TAG
set -euo pipefail

die() {
  echo "assets: $*" >&2
  exit 1
}

package_chart() {
  cp -r "$repository/deploy/chart" "$repository/LICENSE" "$work"
  mv "$work/LICENSE" "$work/chart"
  # Checked first, because sed would read other characters itself.
  [[ $REGISTRY =~ ^[A-Za-z0-9.-]+(:[0-9]+)?(/[a-z0-9._-]+)*$ ]] ||
    die "REGISTRY is $REGISTRY: use HOST/PATH, with no scheme and the path in lower case"
  sed -i "s|^  registry: .*|  registry: $REGISTRY|" "$work/chart/values.yaml"
  helm template "$work/chart" --kube-version 1.34.0 --set ssh.destination=USER@HOST >"$work/rendered"
  grep -qF "image: $REGISTRY/webhook:$version" "$work/rendered" || die "the chart does not name $REGISTRY/webhook:$version"
  helm package "$work/chart" --destination "$output" >&2
}

# archive_plugin OS-ARCH. It prints that platform's entry of the krew manifest.
archive_plugin() {
  local archive=kubectl-slurm-$version-$1.tar.gz sum
  # The mode is set anew, since a workflow's artifacts lose it.
  install -D -t "$work/$1" "$binaries/$1"/{kubectl-slurm,kubectl_complete-slurm}
  install -m 644 "$repository/LICENSE" "$work/$1"
  tar -C "$work/$1" --owner 0 --group 0 --numeric-owner --mtime @0 -czf "$output/$archive" \
    LICENSE kubectl-slurm kubectl_complete-slurm
  sum=$(sha256sum <"$output/$archive")
  cat <<YAML
    - selector:
        matchLabels: { os: ${1%-*}, arch: ${1#*-} }
      uri: $HOMEPAGE/releases/download/$RELEASE_TAG/$archive
      sha256: "${sum%% *}"
      bin: kubectl-slurm
YAML
}

krew_header() {
  cat <<YAML
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: slurm
spec:
  version: $RELEASE_TAG
  homepage: $HOMEPAGE
  shortDescription: Show the Slurm jobs that pods hold
  description: |
    For clusters that run k8s-slurm-injector. It shows the pods in Slurm's
    queue, why one waits, who holds each GPU and what past pods used, and it
    checks an installation.
  caveats: |
    For shell completion, put kubectl_complete-slurm on your PATH. It is in
    ~/.krew/store/slurm/$RELEASE_TAG.
  platforms:
YAML
}

[[ $# == 2 ]] || die "give two directories: assets.sh BINARIES OUTPUT"
binaries=$1 output=$2
repository=$(cd "$(dirname "$0")/../.." && pwd)
version=$(sed -n 's/^version: //p' "$repository/deploy/chart/Chart.yaml")
[[ ${REGISTRY:-} ]] || die "set REGISTRY to where the images go, such as registry.example/slurm-injector"
[[ ${HOMEPAGE:-} =~ ^https?://[^[:space:]]+$ ]] || die "set HOMEPAGE to the repository's URL"
[[ ${RELEASE_TAG:-} == "v$version" ]] ||
  die "RELEASE_TAG is '${RELEASE_TAG:-}' and the chart's version is $version: tag v$version, or change the version"
command -v helm >/dev/null || die "install helm"
REGISTRY=${REGISTRY%/} HOMEPAGE=${HOMEPAGE%/}
platforms=()
for platform in {linux,darwin}-{amd64,arm64}; do
  [[ ! -d $binaries/$platform ]] || platforms+=("$platform")
done
((${#platforms[@]})) || die "$binaries has no directory such as linux-amd64: run binaries.sh first"
mkdir -p "$output"
[[ ! $(ls -A "$output") ]] || die "$output is not empty, and all of it would be released: name a new directory"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

package_chart
{
  krew_header
  for platform in "${platforms[@]}"; do archive_plugin "$platform"; done
} >"$output/slurm.yaml"
cd "$output"
sha256sum -- * >"$work/sums"
tee SHA256SUMS <"$work/sums"
