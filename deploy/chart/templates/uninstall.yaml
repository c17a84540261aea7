{{- $hook := `helm.sh/hook: pre-delete, helm.sh/hook-delete-policy: "before-hook-creation,hook-succeeded"` -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: k8s-slurm-injector-uninstall
  namespace: {{ .Release.Namespace }}
  annotations: { {{ $hook }}, helm.sh/hook-weight: "0" }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k8s-slurm-injector-uninstall
  annotations: { {{ $hook }}, helm.sh/hook-weight: "0" }
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [k8s-slurm-injector-webhook]
    verbs: [delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, delete]
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [k8s-slurm-injector]
    verbs: [get, delete]
  - apiGroups: [k8s-slurm-injector.io]
    resources: [accounts, users]
    verbs: [list, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k8s-slurm-injector-uninstall
  annotations: { {{ $hook }}, helm.sh/hook-weight: "0" }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: k8s-slurm-injector-uninstall }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector-uninstall, namespace: {{ .Release.Namespace }} }
---
# Deletes the pods that would wait for a grant for ever, stops the webhook, and removes its finalizers.
apiVersion: batch/v1
kind: Job
metadata:
  name: k8s-slurm-injector-uninstall
  namespace: {{ .Release.Namespace }}
  annotations: { {{ $hook }}, helm.sh/hook-weight: "1" }
spec:
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: k8s-slurm-injector-uninstall
      {{- include "injector.placement" . }}
      containers:
        - name: uninstall
          image: {{ .Values.image.registry }}/webhook:{{ include "injector.tag" . }}
          args: [uninstall]
          {{- include "injector.confinement" . | nindent 10 }}
