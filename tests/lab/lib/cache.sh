# shellcheck shell=bash
# What is fetched once and shared by all labs: a root file system and the Kubernetes programs.

HELM_VERSION=3.19.0
COREDNS_VERSION=1.12.1
KUBERNETES_PROGRAMS=(kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl)
PROGRAMS=$LAB_CACHE/kubernetes-$KUBERNETES_VERSION

PACKAGES=slurmctld,slurmd,slurmdbd,slurm-client,slurm-wlm-basic-plugins,munge,mariadb-server
PACKAGES+=,openssh-server,openssh-client,openssl,tcsh,procps,jq,busybox-static,catatonit,buildah
PACKAGES+=,containerd,runc,etcd-server,containernetworking-plugins,iproute2,iptables,nftables,conntrack
case $SLURM_VERSION in
24.11 | 26.05) SUITE=trixie PACKAGES+=,slurm-wlm-mysql-plugin,netavark ;;
22.05) SUITE=bookworm ;;
*) die "SLURM_VERSION is $SLURM_VERSION: use 24.11, 22.05 or 26.05" ;;
esac
ROOTFS=$LAB_CACHE/$SUITE
[[ $SLURM_VERSION != 26.05 ]] || ROOTFS+=-slurm-26.05

fill_cache() {
  mkdir -p "$LAB_CACHE"
  (
    flock 8
    [[ -e $PROGRAMS.done ]] || fetch_programs 8<&- &
    [[ -e $ROOTFS.done ]] || fetch_rootfs 8<&-
    [[ -e $ROOTFS/opt/mpich ]] || fetch_mpich 8<&-
    wait $!
    [[ -e $ROOTFS/opt/prometheus ]] || fetch_prometheus 8<&-
    [[ -e $ROOTFS/opt/containerd ]] || fetch_containerd forky /opt/containerd 8<&-
    [[ $SUITE == trixie || -e $ROOTFS/opt/old-containerd ]] || fetch_containerd trixie /opt/old-containerd 8<&-
    [[ $LAB_CGROUP_DRIVER != systemd || -e $ROOTFS.systemd.done ]] || fetch_systemd 8<&-
  ) 8<"$LAB_CACHE"
}

# bootstrap SUITE DIRECTORY PACKAGES
bootstrap() {
  if ! has debootstrap; then
    has apt-get || die "install debootstrap, which builds the lab's root file system"
    say "installing debootstrap"
    quietly apt-get update
    quietly env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      debootstrap debian-archive-keyring
  fi
  say "building a Debian $1 root file system: once, 1 GB, a few minutes (log: $2.log)"
  rm -rf --one-file-system "$2"
  # The namespaces end any mount or daemon that a package's scripts leave.
  unshare --mount --pid --fork --kill-child --mount-proc \
    debootstrap --variant=minbase --include="$3" "$1" "$2" >"$2.log" 2>&1 ||
    die "debootstrap failed:"$'\n'"$(tail "$2.log")"
  rm -f "$2"/var/cache/apt/archives/*.deb
}

fetch_rootfs() {
  rm -f "$ROOTFS.systemd.done"
  bootstrap "$SUITE" "$ROOTFS" "$PACKAGES"
  [[ $SUITE != trixie ]] || use_older_mariadb_client
  [[ $SLURM_VERSION != 26.05 ]] || use_newer_slurm
  touch "$ROOTFS.done"
}

# With trixie's libmariadb3, slurmdbd dies of error 5027, "Number of columns in result set".
use_older_mariadb_client() {
  cp /etc/hosts "$ROOTFS/etc/hosts"
  sed -i 's/ trixie / bookworm /' "$ROOTFS/etc/apt/sources.list"
  quietly chroot "$ROOTFS" sh -ec 'cd /tmp; apt-get update; apt-get download libmariadb3/bookworm
    dpkg-deb -x libmariadb3_*.deb old; cp old/usr/lib/*/libmariadb.so.3 /usr/local/lib; ldconfig; rm -r old ./*.deb'
}

# Only Slurm is forky's, so that the runs differ in nothing else.
use_newer_slurm() {
  install_from forky slurm{ctld,d,dbd,-client,-wlm-basic-plugins,-wlm-mysql-plugin}
  [[ $(chroot "$ROOTFS" slurmctld -V) == *" $SLURM_VERSION."* ]] || die "Debian forky no longer has Slurm $SLURM_VERSION"
}

# The machine's apt knows whether its mirror is a snapshot, whose index for forky expires in a week.
allow_snapshot_mirror() {
  ! has apt-config || apt-config dump Acquire::Check-Valid-Until >"$ROOTFS/etc/apt/apt.conf.d/mirror"
}

# install_from SUITE PACKAGE...: the sources name bookworm since use_older_mariadb_client.
install_from() {
  cp /etc/hosts "$ROOTFS/etc/hosts"
  allow_snapshot_mirror
  quietly unshare --mount --pid --fork --kill-child --root "$ROOTFS" --mount-proc sh -ec "
    sed 's/ bookworm / $1 /' /etc/apt/sources.list >/tmp/sources
    apt='apt-get -o Dir::Etc::SourceList=/tmp/sources'
    \$apt update; DEBIAN_FRONTEND=noninteractive \$apt install -y --no-install-recommends ${*:2}; rm /tmp/sources"
}

# For the MiniCluster tests' image. Unpacked and not installed: its dependencies would bring compilers and GPU runtimes.
# Always trixie's, with the libraries that it loads, since bookworm's can hang in MPI_Finalize.
fetch_mpich() {
  local work=/tmp/mpich package
  local apt=(chroot "$ROOTFS" env --chdir "$work" apt-get -o "Dir::Etc::SourceList=$work/sources"
    -o "Dir::State::Lists=$work/lists" -o Dir::State::status=/dev/null)
  rm -rf "$ROOTFS$work"
  mkdir -p "$ROOTFS$work/lists"
  cp /etc/hosts "$ROOTFS/etc/hosts"
  sed 's/ bookworm / trixie /' "$ROOTFS/etc/apt/sources.list" >"$ROOTFS$work/sources"
  quietly "${apt[@]}" update
  quietly "${apt[@]}" download mpich libmpich{12,-dev} libucx0 libslurm42t64 libhwloc15 libudev1 libcap2 libc6 libgcc-s1
  for package in "$ROOTFS$work"/*.deb; do chroot "$ROOTFS" dpkg-deb -x "${package#"$ROOTFS"}" $work/root; done
  find "$ROOTFS$work/root" \( -name '*.a' -o -name 'libmpich[cf]*' -o -path '*/gconv/*' -o -path '*/ucx/*' \) -delete
  mv "$ROOTFS$work/root" "$ROOTFS/opt/mpich"
  rm -r "$ROOTFS$work"
}

fetch_programs() {
  rm -rf "$PROGRAMS"
  if programs_on_path; then
    say "taking Kubernetes $KUBERNETES_VERSION from PATH"
    local program
    for program in "${KUBERNETES_PROGRAMS[@]}" helm coredns; do
      install -D "$(command -v "$program")" "$PROGRAMS/bin/$program"
    done
  elif has micromamba; then
    say "fetching Kubernetes $KUBERNETES_VERSION from conda-forge"
    quietly micromamba create -y -p "$PROGRAMS" --override-channels -c conda-forge \
      kubernetes-{server,client}="$KUBERNETES_VERSION" kubernetes-helm coredns
  else
    say "fetching the Kubernetes $KUBERNETES_VERSION release"
    fetch_releases
  fi
  touch "$PROGRAMS.done"
}

# For the tests of the dashboard and the alerts. Unpacked and not installed: only its web pages have dependencies.
fetch_prometheus() {
  cp /etc/hosts "$ROOTFS/etc/hosts"
  quietly chroot "$ROOTFS" sh -ec 'rm -rf /tmp/prometheus; mkdir /tmp/prometheus; cd /tmp/prometheus; apt-get update
    apt-get download prometheus; dpkg-deb -x prometheus_*.deb .; mv usr/bin /opt/prometheus; rm -r /tmp/prometheus'
}

# fetch_containerd SUITE DIRECTORY, for node1. Trixie's containerd drops the CDI devices of an NRI plugin, and bookworm's has no NRI.
fetch_containerd() {
  cp /etc/hosts "$ROOTFS/etc/hosts"
  allow_snapshot_mirror
  quietly chroot "$ROOTFS" sh -ec "rm -rf /tmp/containerd; mkdir -p /tmp/containerd/lists; cd /tmp/containerd
    sed -E 's/ (bookworm|trixie) / $1 /' /etc/apt/sources.list >sources
    apt=\"apt-get -o Dir::Etc::SourceList=\$PWD/sources -o Dir::State::Lists=\$PWD/lists -o Dir::State::status=/dev/null\"
    \$apt update; \$apt download containerd
    dpkg-deb -x containerd_*.deb .; usr/bin/containerd --version; mv usr/bin $2; rm -r /tmp/containerd"
}

# Slurm asks systemd for its cgroup over D-Bus.
fetch_systemd() {
  say "adding systemd and D-Bus to the root file system"
  install_from "$SUITE" systemd dbus
  touch "$ROOTFS.systemd.done"
}

programs_on_path() {
  hash "${KUBERNETES_PROGRAMS[@]}" helm coredns 2>/dev/null && [[ $(kubelet --version) == *"v$KUBERNETES_VERSION"* ]]
}

fetch_releases() {
  local arch program coredns=https://github.com/coredns/coredns/releases/download/v$COREDNS_VERSION
  has curl || die "install curl or micromamba, to fetch Kubernetes"
  case $HOSTTYPE in
  x86_64) arch=amd64 ;;
  aarch64) arch=arm64 ;;
  *) die "no release is known for $HOSTTYPE: put the Kubernetes programs, helm and coredns on PATH" ;;
  esac
  mkdir -p "$PROGRAMS/bin"
  for program in "${KUBERNETES_PROGRAMS[@]}"; do
    download "https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/$arch/$program" "$PROGRAMS/bin/$program"
  done
  download "https://get.helm.sh/helm-v$HELM_VERSION-linux-$arch.tar.gz" "$PROGRAMS/helm.tgz"
  download "$coredns/coredns_${COREDNS_VERSION}_linux_$arch.tgz" "$PROGRAMS/coredns.tgz"
  tar -C "$PROGRAMS/bin" -xf "$PROGRAMS/helm.tgz" --strip-components 1 "linux-$arch/helm"
  tar -C "$PROGRAMS/bin" -xf "$PROGRAMS/coredns.tgz" coredns
  chmod 755 "$PROGRAMS"/bin/*
}

download() {
  local url=$1 file=$2 sum
  curl -fsSL --retry 3 -o "$file" "$url"
  sum=$(curl -fsSL --retry 3 "$url.sha256")
  sha256sum --check --status <<<"${sum%% *}  $file" || die "$url does not match its checksum"
}
