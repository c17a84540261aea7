{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: k8s-slurm-injector
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels: { app: k8s-slurm-injector }
  endpoints:
    - port: metrics
      path: {{ get $.Values.settings "metrics-path" | default "/metrics" }}
      interval: {{ .interval }}
      # Or the namespace that holds a GPU would be replaced by ours.
      honorLabels: true
{{- if ($.Values.agent).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: k8s-slurm-injector-agent
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson .labels }}
spec:
  selector:
    matchLabels: { app: k8s-slurm-injector-agent }
  podMetricsEndpoints:
    - { port: metrics, interval: {{ .interval }}, honorLabels: true }
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: k8s-slurm-injector
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson .labels }}
spec:
  {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: k8s-slurm-injector-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{ toJson .labels }}
data:
  k8s-slurm-injector.json: |
    {{- $.Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
{{- end }}
