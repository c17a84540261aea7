apiVersion: v1
kind: ServiceAccount
metadata:
  name: k8s-slurm-injector
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k8s-slurm-injector
rules:
  # To publish a pod's job, and to stop a pod that has lost it.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # To renew replicas before their time limit, within their budget.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # For the node labels.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  # To give the shim a size that the namespace allows.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  # To count a namespace's GPUs against its quota, and to record that count in the quota's annotations.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch, patch]
  # To learn which pod a shim is.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  # A namespace's own key, and no other Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [k8s-slurm-injector-ssh]
    verbs: [list, watch]
  # The UID of kube-system tells this cluster's jobs from another's. An Account must know if its namespace is going.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  # For their finalizers and conditions.
  - apiGroups: [k8s-slurm-injector.io]
    resources: [accounts, users]
    verbs: [list, watch, patch]
  - apiGroups: [k8s-slurm-injector.io]
    resources: [accounts/status, users/status]
    verbs: [patch]
  # To keep a pod's job to the nodes that can mount its volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
  # To tell a claim for a GPU from one for another device.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates, deviceclasses]
    verbs: [get]
  # To claim the GPUs that Slurm granted.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, create, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list]
  # For the size of a gang that an operator makes, and for how its work ended.
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs, tfjobs, mpijobs]
    verbs: [get]
  - apiGroups: [ray.io]
    resources: [rayclusters, rayjobs]
    verbs: [get]
  # For MiniClusters. A Job's Events say why its pods are refused. The Secrets are written and never read.
  - apiGroups: [k8s-slurm-injector.io]
    resources: [miniclusters]
    verbs: [list, watch]
  - apiGroups: [k8s-slurm-injector.io]
    resources: [miniclusters/status]
    verbs: [patch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # For PodRules, and the namespaces and OpenShift Groups that they name.
  - apiGroups: [k8s-slurm-injector.io]
    resources: [podrules]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  - apiGroups: [user.openshift.io]
    resources: [groups]
    verbs: [list, watch]
  # For the caBundle and the selectors.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [k8s-slurm-injector-webhook]
    verbs: [list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k8s-slurm-injector
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: k8s-slurm-injector }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector, namespace: {{ .Release.Namespace }} }
---
# Whoever may edit a namespace's Jobs may edit its MiniClusters.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k8s-slurm-injector-miniclusters
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [k8s-slurm-injector.io]
    resources: [miniclusters, miniclusters/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: k8s-slurm-injector
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ .Values.ssh.secretName }}]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [k8s-slurm-injector-ssh-accounting]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [k8s-slurm-injector-state]
    verbs: [get, list, watch, update]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [k8s-slurm-injector]
    verbs: [get, update, patch]
  # The public key, for the node agents. It is written by apply, so its creation too has a name.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [k8s-slurm-injector-agent]
    verbs: [create, patch]
  # To see whether the agent's pods can be made.
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [k8s-slurm-injector-agent]
    verbs: [get, list, watch]
  # RBAC cannot limit these creations by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: k8s-slurm-injector
  namespace: {{ .Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: k8s-slurm-injector }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector, namespace: {{ .Release.Namespace }} }
