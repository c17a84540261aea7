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
    verbs: [get, delete]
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
  # To find the workloads whose next pods would run outside Slurm.
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [list]
  - apiGroups: [batch]
    resources: [jobs, cronjobs]
    verbs: [list]
  - apiGroups: [k8s-slurm-injector.io]
    resources: [podrules]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list]
  # To take our taint and labels off.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, patch]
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
# Deletes the pods that would wait for a grant for ever, stops the webhook, and removes its finalizers, taint and node
# labels. While a workload's next pod would run outside Slurm, it changes nothing and fails, and its log says what to do.
apiVersion: batch/v1
kind: Job
metadata:
  name: k8s-slurm-injector-uninstall
  namespace: {{ .Release.Namespace }}
  annotations: { {{ $hook }}, helm.sh/hook-weight: "1", helm.sh/hook-output-log-policy: hook-failed }
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules: [{ action: FailJob, onExitCodes: { operator: In, values: [3] } }]
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: k8s-slurm-injector-uninstall
      {{- include "injector.placement" . }}
      containers:
        - name: uninstall
          image: {{ .Values.image.registry }}/webhook:{{ include "injector.tag" . }}
          args: [uninstall]
          # The settings say which pods are injected without asking.
          {{- with include "injector.settings" . }}
          env:
            {{- trim . | nindent 12 }}
          {{- end }}
          envFrom:
            - configMapRef: { name: k8s-slurm-injector-settings, optional: true }
          terminationMessagePolicy: FallbackToLogsOnError
          {{- include "injector.confinement" . | nindent 10 }}
