#!/bin/sh
# Taints the nodes that Slurm shares, and has the webhook keep other pods off them. Run it again when a node joins.
set -eu
name=k8s-slurm-injector
taint=$name/shared

# The setting comes first, since it is what lets injected pods past the taint. The webhook needs a toleration of its
# own where every node is shared.
kubectl --namespace "$name" patch deployment "$name" --patch "
spec:
  template:
    spec:
      tolerations: [{ key: $taint, operator: Exists }]
      containers: [{ name: $name, env: [{ name: SLURM_INJECTOR_GUARD_TAINT, value: $taint }] }]"
kubectl --namespace "$name" rollout status deployment "$name" --timeout 5m

# The webhook puts this label on each node that Slurm knows.
kubectl taint nodes --selector "$name/slurm-num-cpus" --overwrite "$taint:NoSchedule"
