# The students of one class, in a namespace that several classes share.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: PodRule
metadata:
  name: cs101
spec:
  priority: 10
  match:
    namespaces: [notebooks]
    groups: [cs101]
    members: [mary-jo@example.edu]
    userLabel:
      key: opendatahub.io/user
      creators: ["system:serviceaccount:opendatahub:notebook-controller-service-account"]
  labels: { class: cs101 }
  slurm:
    inject: true
    defaults: { time: 2h }
    enforce: { account: cs101, qos: normal }
  limits:
    images: ["registry.example/cs101/*"]
    maxCpu: 2
    maxMemory: 8Gi
    maxGpus: 0
    message: Pick the cs101 image and the Small size.
