# For `kubectl slurm`. Neither account has any right: a token of one shows the webhook that its holder may ask.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: k8s-slurm-injector-viewer
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: k8s-slurm-injector-doctor
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
# Bind this to those who may run `kubectl slurm nodes`, and so see who holds each GPU.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k8s-slurm-injector-viewer
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [k8s-slurm-injector-viewer]
    verbs: [create]
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:k8s-slurm-injector:shims"]
    verbs: [get]
---
# Bind this to those who may run `kubectl slurm doctor`. It asks pods, since the Service hides those that are not Ready.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k8s-slurm-injector-doctor
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [k8s-slurm-injector-doctor]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log, pods/proxy]
    verbs: [get]
---
# For `kubectl slurm enroll` and `history`. Any pod can reach this port too, and the webhook checks each call itself.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k8s-slurm-injector-caller
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [services/proxy]
    resourceNames: ["https:k8s-slurm-injector:shims"]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k8s-slurm-injector-caller
  namespace: {{ .Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: k8s-slurm-injector-caller }
subjects:
  - { apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:authenticated" }
