{{- if and (or .Values.accounts .Values.users) (ne (get .Values.settings "accounting" | toString) "true") }}
{{- fail "accounts and users need --set settings.accounting=true" }}
{{- end }}
{{- range $kind, $entries := dict "Account" .Values.accounts "User" .Values.users "PodRule" .Values.rules }}
{{- range $name, $entry := $entries }}
{{- /* An entry of null, as from --set accounts.NAME=null, is left out. */}}
{{- if kindIs "map" $entry }}
{{- $metadata := dict "name" $name "labels" (dict "app.kubernetes.io/part-of" "k8s-slurm-injector") }}
{{- if ne $kind "PodRule" }}{{ $metadata = set $metadata "namespace" $.Release.Namespace }}{{ end }}
---
apiVersion: k8s-slurm-injector.io/v1alpha1
kind: {{ $kind }}
metadata: {{ merge $metadata ($entry.metadata | default dict) | toJson }}
spec: {{ omit $entry "metadata" | toJson }}
{{- end }}
{{- end }}
{{- end }}
