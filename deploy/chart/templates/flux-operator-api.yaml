{{- if or .Values.fluxOperatorApi (eq (toString (get .Values.settings "flux-operator-api")) "true") }}
{{- with lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "miniclusters.flux-framework.org" }}
{{- $by := dig "metadata" "labels" "app.kubernetes.io/managed-by" "" . }}
{{- if or (ne $by "k8s-slurm-injector") (dig "metadata" "annotations" "controller-gen.kubebuilder.io/version" "" .) }}
{{- fail "fluxOperatorApi is refused: miniclusters.flux-framework.org is the Flux Operator's own CRD, and we do not take it over. Turn the value off, or uninstall that operator and its CRD" }}
{{- end }}
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k8s-slurm-injector-flux
rules:
  # The webhook installs this one CRD, so that no uninstall removes it.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [miniclusters.flux-framework.org]
    verbs: [get, create, patch]
  # There, cleanup deletes the MiniCluster itself.
  - apiGroups: [flux-framework.org]
    resources: [miniclusters]
    verbs: [get, list, watch, delete]
  - apiGroups: [flux-framework.org]
    resources: [miniclusters/status]
    verbs: [patch]
  # To keep one name from being used in both groups.
  - apiGroups: [k8s-slurm-injector.io]
    resources: [miniclusters]
    verbs: [get]
  # The pod of the services.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: k8s-slurm-injector-flux
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: k8s-slurm-injector-flux }
subjects:
  - { kind: ServiceAccount, name: k8s-slurm-injector, namespace: {{ .Release.Namespace }} }
---
# Whoever may edit a namespace's Jobs may edit these MiniClusters too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: k8s-slurm-injector-flux-miniclusters
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [flux-framework.org]
    resources: [miniclusters, miniclusters/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
