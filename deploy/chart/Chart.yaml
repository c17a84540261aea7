apiVersion: v2
name: k8s-slurm-injector
description: Puts Kubernetes pods under Slurm, over SSH.
type: application
# `make generate` copies these two from Cargo.toml.
version: 0.2.0
appVersion: 0.2.0
# For ValidatingAdmissionPolicy and match conditions.
kubeVersion: ">=1.30.0-0"
keywords: [slurm, gpu, hpc]
