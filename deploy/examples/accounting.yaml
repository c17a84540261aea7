# A department, a team in it, and a member. It needs --accounting: see docs/accounting.md.
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: Account
metadata:
  name: physics
  namespace: k8s-slurm-injector
spec:
  description: department of physics
  limits:
    fairshare: 100
    grpTRES: {cpu: 64, mem: 256G, gres/gpu: 6}
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: Account
metadata:
  name: optics
  namespace: k8s-slurm-injector
spec:
  parentAccount: physics
  limits:
    grpTRES: {gres/gpu: 1}
    maxWallPerJob: 12h
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: User
metadata:
  name: student1
  namespace: k8s-slurm-injector
spec:
  associations:
    - account: optics
      limits: {maxJobs: 4}
    - account: physics
      partition: urgent
      limits: {maxJobs: 1, maxWallPerJob: 30m}
