#!/usr/bin/env bash
# How stored.json was made: af555cb, in a lab, is given given.yaml, and what the API server then holds is written down.
# The keys in it are that lab's, and open nothing. The sample is never edited: for another release, add another.

# shellcheck source-path=SCRIPTDIR
set -euo pipefail
cd "$(dirname "$0")/../../.."
. tests/upgrade/common.sh

export LAB=${LAB:-/var/tmp/k8s-slurm-injector-lab}-record
trap 'tests/lab/lab down' EXIT
build_commit af555cb
tests/lab/lab up
load_images af555cb
tests/lab/lab run bash -euo pipefail >tests/upgrade/af555cb/stored.json <<'SCRIPT'
name=k8s-slurm-injector old=target/upgrade/af555cb
{
  ssh-keygen -q -t ed25519 -N '' -C sample -f /tmp/key
  for user in k8s k8sadmin; do cat /tmp/key.pub >>/home/$user/.ssh/authorized_keys; done
  for namespace in $name stored tenant; do kubectl create namespace $namespace; done
  kubectl -n $name create secret generic $name-ssh-id-rsa --from-file id_rsa=/tmp/key
  kubectl -n tenant create secret generic $name-ssh --from-literal user=alice --from-file id_ed25519=/tmp/key
  kubectl -n stored create secret generic host-key --from-file /etc/ssh/ssh_host_ed25519_key
  kubectl -n $name create configmap $name-settings --from-env-file $old/settings.env
  kubectl apply --server-side -f $old/deploy/crds.yaml
  sed -e 's/<SSH Destination>/k8s@login.lab.example/' -e 's/<SSH Port>/22/' \
    -e "s|$name\(/[a-z]*\):0.1.0|lab.local/af555cb\1:0|" $old/deploy/app.yaml | kubectl apply -f -
  kubectl -n $name rollout status deployment/$name --timeout 120s
  kubectl apply -f $old/deploy/webhooks.yaml
  timeout 60 sh -c "until kubectl create --dry-run=server -o json -f $old/deploy/sample-pod.yaml | grep -q slurm-shim; do sleep 1; done"

  kubectl apply -f $old/deploy/examples/accounting.yaml -f $old/deploy/examples/podrule-class.yaml \
    -f $old/deploy/examples/podrule-tolerations.yaml -f tests/upgrade/af555cb/given.yaml
  kubectl -n $name wait accounts,users --all --for condition=Ready --timeout 120s
  kubectl -n stored wait minicluster/done --for jsonpath='{.status.phase}'=Succeeded --timeout 120s
  kubectl -n stored create deployment stamped --image lab.local/busybox:1 --replicas 0 --as mary --as-group system:masters
} >&2 </dev/null
kubectl get secrets,podrules,accounts,users,miniclusters,deployments --all-namespaces -o json |
  jq --sort-keys '[.items[] | select(.metadata.ownerReferences == null and .metadata.name != "k8s-slurm-injector")
    | del(.metadata | .uid, .resourceVersion, .creationTimestamp, .annotations["kubectl.kubernetes.io/last-applied-configuration"])]'
SCRIPT
