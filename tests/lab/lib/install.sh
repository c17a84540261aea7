# shellcheck shell=bash
# Installs the product as a user would, from the real Dockerfiles and manifests.

NAME=k8s-slurm-injector
IMAGE_TAG=$(sed -n 's/^version = "\(.*\)"$/\1/p' "$REPO/Cargo.toml")

kube() { on head kubectl "$@"; }

# Like `kubectl create`, but the object may exist already.
create() { kube create "$@" --dry-run=client --output yaml | kube apply --filename - >&2; }

checksum() { cat "$@" | sha256sum; }

# product_image webhook|shim|agent BINARY
product_image() {
  local image=$NAME/$1:$IMAGE_TAG dockerfile=Dockerfile.$1 binary=$2 context=$LAB/product/$1 sum
  [[ -x $binary ]] || die "$binary is missing: run 'cargo build --bins'"
  sum=$(checksum "$binary" "$dockerfile")
  if [[ -e $context.sum && $(<"$context.sum") == "$sum" ]]; then return; fi
  say "building $image"
  install -D -t "$context" "$binary"
  build_image "$image" "$dockerfile" "$context" --build-arg BINARY=prebuilt
  echo "$sum" >"$context.sum"
}

injects() {
  local names
  # Under another name, because a pod that exists would turn the request into an update.
  names=$(kube create --dry-run=client --filename deploy/sample-pod.yaml --output json |
    on head jq '.metadata.name = "lab-probe"' |
    kube create --dry-run=server --filename - --output 'jsonpath={.spec.initContainers[*].name}') || return
  echo "init containers: $names"
  [[ " $names " == *" slurm-shim "* ]]
}

# On node1 only, so that the tests cover nodes of both kinds. The checksum restarts it for a new image.
install_agent() {
  kube create --dry-run=client --filename deploy/agent.yaml --output json |
    on head jq --arg sum "$(<"$LAB/product/agent.sum")" "(select(.kind == \"DaemonSet\") | .spec.template) |= (
      .spec.nodeSelector = {\"kubernetes.io/hostname\": \"node1\"} | .metadata.annotations.sum = \$sum |
      .spec.containers[0].env += [{name: \"SLURM_INJECTOR_METRICS_NAMES\", value: \"true\"}])" |
    kube apply --filename - >&2
  kube rollout status daemonset $NAME-agent --namespace $NAME --timeout $((120 * LAB_SLOWDOWN))s >&2 ||
    die "the agent did not become ready:"$'\n'"$(kube logs daemonset/$NAME-agent --namespace $NAME --tail 20)"
  quietly kube wait node/node1 --for "jsonpath={.metadata.labels.$NAME/slurm-agent}" --timeout $((60 * LAB_SLOWDOWN))s
}

# Not at boot, since the lab boots while cargo builds it.
install_dra_driver() {
  local versions
  versions=$(kube api-versions)
  grep -qx resource.k8s.io/v1 <<<"$versions" && [[ ! -e $LAB/nvidia ]] || return 0
  if [[ ! -x $1 ]]; then
    say "node1 gets no DRA driver, since $1 is missing"
    return
  fi
  if ! cmp -s "$1" "$LAB/node1/dra-driver"; then
    service stop node1-dra
    install "$1" "$LAB/node1/dra-driver"
  fi
  service start node1-dra
}

install_product() {
  cd "$REPO" || exit
  local binaries existing program sum running=$LAB/product/running.sum
  binaries=${CARGO_TARGET_DIR:-target}/${CARGO_BUILD_TARGET:-$(rustc --print host-tuple)}/${PROFILE_DIR:-debug}
  product_image webhook "$binaries/$NAME"
  product_image shim "$binaries/../${SHIM_PROFILE_DIR:-${PROFILE_DIR:-debug}}/slurm-shim"
  product_image agent "$binaries/../${SHIM_PROFILE_DIR:-${PROFILE_DIR:-debug}}/slurm-agent"
  for program in kubectl-slurm kubectl_complete-slurm; do
    on head install /dev/stdin /usr/local/bin/$program <"$binaries/$program"
  done

  install_dra_driver "$binaries/lab-dra-driver"

  say "installing deploy/"
  create namespace $NAME
  create secret generic $NAME-ssh-id-rsa --namespace $NAME --from-file /lab/id_rsa --from-file /lab/id_rsa.pub
  create configmap $NAME-settings --namespace $NAME --from-env-file tests/lab/settings.env
  ! grep -q ^kind: deploy/crds.yaml || kube apply --server-side --filename deploy/crds.yaml >&2
  kube apply --filename deploy/flux-operator-api >&2
  existing=$(kube get deployment $NAME --namespace $NAME --ignore-not-found --output name)
  sed -e "s/<SSH Destination>/k8s@${ALIAS[head]}/" -e 's/<SSH Port>/22/' deploy/app.yaml | kube apply --filename - >&2

  # Neither a new image under the old tag nor a new ConfigMap changes the Deployment.
  sum=$(checksum "$LAB/product/webhook.sum" tests/lab/settings.env)
  if [[ $existing && ! (-e $running && $(<"$running") == "$sum") ]]; then
    kube rollout restart deployment $NAME --namespace $NAME >&2
  fi
  echo "$sum" >"$running"
  if ! kube rollout status deployment $NAME --namespace $NAME --timeout $((120 * LAB_SLOWDOWN))s >&2; then
    kube get pods --namespace $NAME >&2
    kube logs --selector app=$NAME --namespace $NAME --prefix --tail 20 >&2
    die "the webhook did not become ready"
  fi
  kube apply --filename deploy/webhooks.yaml >&2
  await 60 injects
  install_agent
  say "installed"
}
