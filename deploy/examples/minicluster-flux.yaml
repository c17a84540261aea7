# A Flux instance over two nodes, which runs the command as one job of two tasks. The image needs flux on its PATH.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: MiniCluster
metadata:
  name: flux
spec:
  size: 2
  tasks: 2
  containers:
    - image: fluxrm/flux-core:bookworm
      runFlux: true
      command: echo "task $FLUX_TASK_RANK is on $(hostname)"
