# Each pod's job belongs to the user who made the pod. See docs/users.md.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: PodRule
metadata:
  name: research
spec:
  match:
    namespaces: [research]
  slurm:
    runAs:
      stripSuffix: "@example.edu"
      names: { mary-jo@example.edu: mjo }
