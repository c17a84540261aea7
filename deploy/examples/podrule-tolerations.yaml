# Lets the pods with one label onto nodes that have the taint dedicated=gpu:NoSchedule.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: PodRule
metadata:
  name: dedicated-gpu
spec:
  match:
    podSelector:
      matchLabels: { component: nvidia-gpu }
  tolerations:
    - { key: dedicated, operator: Equal, value: gpu, effect: NoSchedule }
