#!/bin/sh
# Turns the guard on in an installation from the plain manifests. The webhook then taints each node that Slurm knows.
#
#   guard-nodes.sh [--force] [NAMESPACE...]
#
# The guard leaves each NAMESPACE alone from now on. If it would stop a workload, such as the nodes' network plugin,
# this lists it and changes nothing, unless --force is given. The list comes from `kubectl slurm doctor`.
set -eu
name=k8s-slurm-injector
setting=SLURM_INJECTOR_GUARD_EXEMPT_NAMESPACES

force='' exemptions=''
[ "${1:-}" != --force ] || { force=yes && shift; }
container='{.spec.template.spec.containers[0]'
ours() { kubectl --namespace "$name" get --ignore-not-found "$1" --output "jsonpath=$2"; }
exempt=$(ours deployment/$name "$container.env[?(@.name=='$setting')].value}")
exempt=${exempt:-$(ours configmap/$name-settings "{.data.$setting}")}
exempt=${exempt:-'^kube-,^openshift-,^(nvidia-)?gpu-operator$'}
for namespace; do
  case $namespace in '' | -* | *[!a-z0-9-]*) echo "usage: $0 [--force] [NAMESPACE...]" >&2 && exit 2 ;; esac
  exempt="$exempt,^$namespace\$"
  exemptions=$setting=$exempt
done

if [ -z "$force" ]; then
  report=$(kubectl slurm doctor --no-trial | sed -n '/^[A-Za-z]* *guard /,/ trial-pod /p')
  case $report in
  '' | skip*) echo "Cannot tell what the guard would stop: install 'kubectl slurm' and mend what its doctor says, or give --force." >&2 && exit 1 ;;
  esac
  stopped=$(echo "$report" | grep -oE '(DaemonSet|Deployment|StatefulSet) [^ ]+: its .*' || true)
  for namespace; do
    stopped=$(echo "$stopped" | grep -v "^[A-Za-z]* $namespace/[^ ]* its pods are refused" || true)
  done
  if [ -n "$stopped" ]; then
    printf 'The guard would stop these:\n%s\n' "$stopped"
    echo "Nothing was changed. Mend them, name the namespaces to exempt, or give --force." >&2 && exit 1
  fi
fi

kubectl --namespace "$name" set env deployment "$name" SLURM_INJECTOR_GUARD_TAINT=$name/shared ${exemptions:+"$exemptions"}
kubectl --namespace "$name" rollout status deployment "$name" --timeout 5m
# A new replica must lead first. The webhook puts this label on each node that Slurm knows.
kubectl wait nodes --selector $name/slurm-num-cpus --timeout 2m --for "jsonpath={.spec.taints[?(@.key=='$name/shared')].key}"
