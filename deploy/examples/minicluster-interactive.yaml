# A pod to `kubectl exec` into, which `kubectl scale smc/desk --replicas=2` gives a second node.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: MiniCluster
metadata:
  name: desk
spec:
  size: 1
  maxSize: 2
  interactive: true
  containers:
    - image: busybox:1
      launcher: true
