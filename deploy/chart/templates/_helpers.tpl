{{- define "injector.tag" -}}
{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "injector.tlsSecret" -}}
{{ .Values.tls.secretName | default (ternary "k8s-slurm-injector-tls" "" .Values.tls.certManager.enabled) }}
{{- end }}

{{/* Not empty if the metrics name pods and namespaces. */}}
{{- define "injector.names" -}}
{{ if or .Values.monitoring.names .Values.monitoring.serviceMonitor.enabled }}true{{ end }}
{{- end }}

{{/*
What every pod of ours shares. They tolerate the guard's taint even while the guard is off, since only a new replica
takes the taint off, and every node may have it. A key of the site's own is read from the Deployment that is replaced.
*/}}
{{- define "injector.placement" -}}
{{- $taints := list "k8s-slurm-injector/shared" (get .Values.settings "guard-taint") }}
{{- range dig "spec" "template" "spec" "containers" list (lookup "apps/v1" "Deployment" .Release.Namespace "k8s-slurm-injector") }}
{{- range .env }}{{ if eq .name "SLURM_INJECTOR_GUARD_TAINT" }}{{ $taints = append $taints .value }}{{ end }}{{ end }}
{{- end }}
{{- $tolerations := .Values.tolerations | default list }}
{{- range compact $taints }}
{{- $tolerations = append $tolerations (dict "key" (regexFind "^[^=:]*" .) "operator" "Exists") }}
{{- end }}
      tolerations: {{ uniq $tolerations | toJson }}
{{- range $field, $value := pick .Values "nodeSelector" "affinity" "priorityClassName" }}
{{- if $value }}{{ dict $field $value | toYaml | nindent 6 }}{{ end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . }}
        {{- end }}
{{- end }}
{{- end }}

{{- define "injector.confinement" -}}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{/* As variables, which take true and false alike. The webhook would ignore a misspelt one, so it is refused here. */}}
{{- define "injector.settings" -}}
{{- $flags := .Files.Get "flags.txt" | splitList "\n" }}
{{- $taken := dict
  "webhook-ssh-destination" "ssh.destination" "webhook-ssh-port" "ssh.port" "ssh-secret" "ssh.secretName"
  "enroll" "ssh.enroll" "shim-image" "image" "tls-cert-file-path" "tls" "tls-key-file-path" "tls"
  "metrics-names" "monitoring.names" }}
{{- range $flag, $value := .Values.settings }}
{{- if hasKey $taken $flag }}
{{- fail (printf "settings.%s is set by the chart: use the value %s" $flag (get $taken $flag)) }}
{{- else if hasSuffix "-listen-address" $flag }}
{{- fail (printf "settings.%s cannot change: the Service and the probes name the port" $flag) }}
{{- else if not (has $flag $flags) }}
{{- fail (printf "settings.%s is no flag of the webhook: docs/reference.md lists them" $flag) }}
{{- end }}
{{- if kindIs "slice" $value }}{{ $value = join "," $value }}{{ end }}
{{- if not (kindIs "string" $value) }}{{ $value = toJson $value }}{{ end }}
- { name: SLURM_INJECTOR_{{ $flag | upper | replace "-" "_" }}, value: {{ quote $value }} }
{{- end }}
{{- if and (.Values.guard).enabled (not (hasKey .Values.settings "guard-taint")) }}
- { name: SLURM_INJECTOR_GUARD_TAINT, value: k8s-slurm-injector/shared }
{{- end }}
{{- if include "injector.names" . }}
- { name: SLURM_INJECTOR_METRICS_NAMES, value: "true" }
{{- end }}
{{- end }}
