# No annotations, env or volumes, and no name yet.
metadata:
  generateName: bare-
  labels: { k8s-slurm-injector/injection: enabled }
spec:
  containers:
    - { name: main, image: busybox }
